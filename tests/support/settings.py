"""Non-default values of ComMem's settings."""

NON_DEFAULT_SETTINGS = {
    "k": 1, "lambda_hpc": 0.3, "lambda_nc": 0.5, "hpc_rule": "full", "nc_rule": "cumulative", "lr_t": 0, "lr_v": 0,
    "adam_eps": 1e-5, "alpha": 1, "beta": 1, "lambda_align": 2, "lambda_sparse": 30, "tau": 0.02, "tau_e": 1,
    "tau_c": 0.1, "tau_conf": 0.5,
}  # fmt: skip
