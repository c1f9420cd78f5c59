"""The layouts of the dialects that have a folder like `hf`'s."""

from refold.families.dialects import llama, phi
from refold.layouts.common.table_layout import TableLayout

YI = TableLayout.of(llama.YI)
BAICHUAN = TableLayout.of(llama.BAICHUAN)
INTERNLM = TableLayout.of(llama.INTERNLM)
INTERNLM2 = TableLayout.of(llama.INTERNLM2)
PHI_MSFT = TableLayout.of(phi.PHI_MSFT)
MIXFORMER = TableLayout.of(phi.MIXFORMER)
