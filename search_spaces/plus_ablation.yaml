description: commem_plus without each of its additions
method: commem_plus
figure: bars
split: val
limit: {digits: 300}
variants:
  - name: commem_plus
  - {name: no replay, set: {replay: 0}}
  - {name: no debiasing, set: {debias: 0}}
  - {name: no pull, set: {pull: 0}}
  - {name: no centring, set: {centre: 0}}
  - {name: no ageing, set: {ageing: 0}}
  - {name: no persistence, set: {persistence: 0}}
  - {name: frozen encoder, set: {lr_n: 0}}
  - {name: commem, method: commem}
