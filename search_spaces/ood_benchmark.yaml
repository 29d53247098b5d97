# coop needs a trained context and difftpt generated images: add them to --methods once those exist.
description: ImageNet and its four natural shifts (Table 1)
figure: benchmark
datasets: [ood]
backbones: [RN50, ViT-B/16]
seeds: [0, 1, 2]
prompts: cupl
without_cupl: templates
limit: {digits: 10}
variants:
  - {name: CLIP, method: zeroshot, prompts: photo}
  - {name: Ensemble, method: zeroshot, prompts: ensemble}
  - {method: tpt, prompts: photo}
  - {method: dynaprompt, prompts: photo}
  - {method: tda, prompts: templates}
  - {method: tps}
  - {method: dmn}
  - {method: dpe}
  - {method: commem}
