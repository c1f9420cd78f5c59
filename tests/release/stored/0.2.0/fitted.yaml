# A precision map, chosen by refold convert --fit.
version: 1
rules:
- type: q2_k
  name:
  - token_embd.weight
- type: iq2_xxs
  name:
  - blk.0.attn_q.weight
- type: iq3_s
  name:
  - blk.0.attn_k.weight
  - blk.0.ffn_gate.weight
- type: iq4_xs
  name:
  - blk.0.attn_v.weight
- type: iq2_s
  name:
  - blk.0.attn_output.weight
- type: iq3_xxs
  name:
  - blk.0.ffn_up.weight
  - blk.0.ffn_down.weight
- type: q2_k
  importance: estimated
  name:
  - output.weight
