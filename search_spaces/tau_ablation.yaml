# tau_e weights views, so it is swept only if views > 1: on ImageNet, or with --set views=8.
description: each temperature and the confidence threshold, one at a time
figure: lines
limit: {digits: 240}
each:
  tau: [0.005, 0.01, 0.02, 0.05]
  tau_c: [0.003, 0.01, 0.03, 0.1]
  tau_conf: [0.03, 0.1, 0.3, 0.6]
  tau_e: [0.01, 0.1, 1, 10]
