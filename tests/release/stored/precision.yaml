version: 1
rules:
  - {role: [embed, head], type: q6_k}
  - {name: "blk.*.attn_v.weight", type: f16}
  - {role: k, layers: 0, type: keep}
  - {role: expert_down, layers: 0-, type: q4_k}
  - {group: experts, type: tq2_0, method: absmean, group_size: row}
  - {type: q8_0}
