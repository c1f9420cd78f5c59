"""The layouts of the dialects that have a folder like `hf`'s."""

from refold.layouts.common.table_layout import TableLayout
from refold.spellings.dialects import llama, phi

YI = TableLayout(llama.YI)
BAICHUAN = TableLayout(llama.BAICHUAN)
INTERNLM = TableLayout(llama.INTERNLM)
INTERNLM2 = TableLayout(llama.INTERNLM2)
PHI_MSFT = TableLayout(phi.PHI_MSFT)
MIXFORMER = TableLayout(phi.MIXFORMER)
