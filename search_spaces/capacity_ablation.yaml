description: the capacity of the detailed memory (Fig. 4C)
figure: lines
limit: {digits: 240}
grid:
  k: [1, 2, 3, 4, 5, 6, 8, 10]
