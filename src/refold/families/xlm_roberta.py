"""XLM-R and CamemBERT: RoBERTa under other names."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.roberta import ROBERTA

_KIN = replace(ROBERTA, defaults=defaults(ROBERTA.defaults, vocab=30522))

XLM_ROBERTA = replace(_KIN, name="xlm-roberta", architecture="XLMRobertaForMaskedLM")
CAMEMBERT = replace(_KIN, name="camembert", architecture="CamembertForMaskedLM")

FAMILIES = [XLM_ROBERTA, CAMEMBERT]
