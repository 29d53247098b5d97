description: the methods that need one view of each image, on equal terms
figure: benchmark
prompts: photo
limit: 1000
methods: [zeroshot, tda, dpe, adapt, dota, oga, tent, sar, roid, commem, commem_plus]
