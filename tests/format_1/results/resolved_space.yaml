name: memory_tsne
description: the detailed memory at four points of the stream, beside DPE's cache
  (Fig. 5 and 6)
methods: [dpe, commem]
datasets: [digits]
backbones: ['RN50:random']
seeds: [0]
order: shuffled
prompts: templates
limit: 2
precision: float32
figure: tsne
fixed: {k: '20', lr_n: '0'}
timed: false
snapshots: 4
