description: time, accuracy and learnable parameters, each method alone and without cached features (Table 3)
figure: efficiency
limit: {digits: 24}
timed: true
methods: [zeroshot, tpt, tda, tps, dmn, dpe, commem]
