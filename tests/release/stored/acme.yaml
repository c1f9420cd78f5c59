version: 1
name: acme
family: llama
config:
  file: acme.json
  keys: {width: hidden_size, depth: num_hidden_layers}
tensors:
  "tokens": embed
  "block{layer+1}.norm1.{gain|shift}": attn_norm
  "block{layer+1}.qkv": {roles: q k v, per: group, order: freq half}
  "block{layer+1}.out": {roles: o, transposed: true}
  "block{layer+1}.norm2.{gain|shift}": mlp_norm
  "block{layer+1}.mlp_in": {roles: gate up, per: ff}
  "block{layer+1}.mlp_out": down
  "norm.{gain|shift}": final_norm
  "logits": head
