// Runs a tower in the newer llama.cpp, and writes a row of float32 for each token of the input.
//   towers MODEL MMPROJ INPUT OUTPUT WIDTH HEIGHT   INPUT holds the bytes of an image
//   towers MODEL MMPROJ INPUT OUTPUT                INPUT holds a sound, as float32
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>

#include "llama.h"
#include "mtmd.h"

int main(int count, char **words) {
    if (count < 5) return 2;
    llama_backend_init();
    auto *model = llama_model_load_from_file(words[1], llama_model_default_params());
    if (!model) return 1;
    auto params = mtmd_context_params_default();
    params.n_threads = 1;
    params.warmup = false;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    auto *context = mtmd_init_from_file(words[2], model, params);
    if (!context) return 1;

    std::ifstream input(words[3], std::ios::binary);
    const std::string data(std::istreambuf_iterator<char>(input), {});
    const mtmd_bitmap *bitmap =
        count > 6 ? mtmd_bitmap_init(std::stoi(words[5]), std::stoi(words[6]),
                                     reinterpret_cast<const unsigned char *>(data.data()))
                  : mtmd_bitmap_init_from_audio(data.size() / sizeof(float),
                                                reinterpret_cast<const float *>(data.data()));
    const mtmd_input_text text{mtmd_default_marker(), strlen(mtmd_default_marker()), false, true};
    auto *chunks = mtmd_input_chunks_init();
    if (mtmd_tokenize(context, chunks, &text, &bitmap, 1)) return 1;

    std::ofstream output(words[4], std::ios::binary);
    for (size_t i = 0; i < mtmd_input_chunks_size(chunks); i++) {
        const auto *chunk = mtmd_input_chunks_get(chunks, i);
        if (mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_TEXT) continue;
        if (mtmd_encode_chunk(context, chunk)) return 1;
        const auto values = mtmd_input_chunk_get_n_tokens(chunk) * llama_model_n_embd_inp(model);
        output.write(reinterpret_cast<const char *>(mtmd_get_output_embd(context)),
                     values * sizeof(float));
    }
    return 0;
}
