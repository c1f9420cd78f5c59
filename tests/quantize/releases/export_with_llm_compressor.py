"""Run as a program, since llm-compressor needs its own transformers: SOURCE FOLDER"""

import sys

import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier


def main(source, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    spared = ["lm_head", "re:.*router.*"]
    oneshot(model, recipe=QuantizationModifier(targets="Linear", scheme="W8A16", ignore=spared))
    model.save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
