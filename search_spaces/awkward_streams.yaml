description: streams on which adapting can do harm; compare each method with zero-shot CLIP in every block
figure: benchmark
methods: [zeroshot, tda, commem, commem_plus]
order: [stuck, blank, unlisted, few_classes, dominant, by_class, inverted, brief]
prompts: photo
limit: 300
