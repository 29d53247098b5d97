datasets:
- digits
backbones:
- RN50:random
methods:
- commem
prompts: templates
order: shuffled
precision: float32
best:
- settings:
    lr_n: 0.0
  method: commem
  backbone: RN50:random
  datasets:
  - digits
  selection: val
