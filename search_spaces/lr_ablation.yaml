description: the residuals' learning rate against that of the normalisation layers (Fig. 4B)
figure: heatmap
limit: {digits: 240}
grid:
  lr_t=lr_v: [1e-5, 1e-4, 1e-3, 1e-2]
  lr_n: [0, 1e-7, 1e-6, 1e-5, 1e-4]
