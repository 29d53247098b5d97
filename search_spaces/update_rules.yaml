description: update rules for the detailed (HPC) and the abstract (NC) memory (Table 4)
figure: bars
limit: {digits: 240}
fixed: {k: 5}
variants:
  - {name: "HPC: none", set: {hpc_rule: none}}
  - {name: "HPC: cumulative", set: {hpc_rule: cumulative}}
  - {name: "HPC: slow EMA (0.1)", set: {lambda_hpc: 0.1}}
  - {name: "HPC: fast EMA (0.9)", set: {lambda_hpc: 0.9}}
  - {name: "HPC: full", set: {hpc_rule: full}}
  - {name: "NC: none", set: {nc_rule: none}}
  - {name: "NC: cumulative", set: {nc_rule: cumulative}}
  - {name: "NC: slow EMA (0.01)", set: {lambda_nc: 0.01}}
  - {name: "NC: fast EMA (0.9)", set: {lambda_nc: 0.9}}
  - {name: "NC: full", set: {nc_rule: full}}
