version: 1
rules:
  - {role: [embed, head], type: q6}
  - {role: down, type: q4g32}
  - {role: v, type: keep}
  - {name: "*.o_proj.weight", type: mxfp4}
  - {type: q3}
