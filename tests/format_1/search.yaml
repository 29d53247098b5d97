fixed: {lr_n: 0}
trials: 4
orders: 1
finalists: 1
confirm_orders: 1
search:
  alpha: {uniform: [0, 60]}
