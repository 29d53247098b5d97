# lr_v is omitted because it had no effect in any search so far.
description: Optuna over ComMem's hyperparameters, chosen on val
limit: {digits: 48}
seeds: [0, 1, 2]
search:
  k: {int: [1, 10]}
  lambda_hpc: {uniform: [0, 1]}
  lambda_nc: {log: [1e-3, 1]}
  lr_t: {log: [1e-6, 1e-2]}
  lr_n: {log: [1e-7, 1e-4]}
  tau: {log: [0.005, 0.05]}
  tau_e: {log: [0.01, 10]}
  tau_c: {log: [0.003, 0.3]}
  tau_conf: {uniform: [0.02, 0.7]}
  alpha: {log: [0.5, 30]}
  beta: {log: [1, 30]}
  lambda_align: {log: [0.01, 5]}
  lambda_sparse: {log: [0.01, 10]}
