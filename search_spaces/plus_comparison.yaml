description: commem_plus, with its encoder adapting and frozen, against the other online methods that need one view
figure: benchmark
prompts: photo
limit: 1000
variants:
  - {method: zeroshot}
  - {method: tda}
  - {method: dpe}
  - {method: adapt}
  - {method: dota}
  - {method: commem_plus, set: {lr_n: 0}}
  - {method: commem_plus}
