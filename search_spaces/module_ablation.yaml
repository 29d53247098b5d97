description: ComMem's learnable modules, switched on one after another (Fig. 4A)
figure: bars
limit: {digits: 400}
seeds: [0, 1, 2]
variants:
  - name: memories and entropy
    set: {lambda_align: 0, lambda_sparse: 0, lr_n: 0}
  - name: + consistency
    set: {lambda_sparse: 0, lr_n: 0}
  - name: + sparsity
    set: {lr_n: 0}
  - name: + normalisation layers
