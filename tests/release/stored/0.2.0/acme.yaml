version: 1
name: acme2
family: qwen3
config:
  file: acme.json
  keys: {width: hidden_size, depth: num_hidden_layers}
tensors:
  "tokens": embed
  "block{layer}.norm1.{gain|shift}": {roles: attn_norm}
  "block{layer}.qkv": {roles: q k v}
  "block{layer}.q_norm.{gain|shift}": q_norm
  "block{layer}.k_norm.{gain|shift}": k_norm
  "block{layer}.out": {roles: o, transposed: true}
  "block{layer}.norm2.{gain|shift}": mlp_norm
  "block{layer}.mlp_in": {roles: up gate}
  "block{layer}.mlp_out": down
  "norm.{gain|shift}": final_norm
  "logits": head
