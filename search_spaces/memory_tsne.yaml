description: the detailed memory at four points of the stream, beside DPE's cache (Fig. 5 and 6)
figure: tsne
limit: {digits: 800}
snapshots: 4
methods: [dpe, commem]
fixed: {k: 20}
