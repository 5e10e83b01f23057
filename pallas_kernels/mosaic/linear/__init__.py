"""Chunkwise linear attention on Mosaic GPU. `driver` joins the passes.

The equations are numbered as in docs/architecture.md, which derives them. The papers:

- GLA: Yang et al., "Gated Linear Attention Transformers with Hardware-Efficient Training", arXiv:2312.06635.
- DeltaNet: Yang et al., "Parallelizing Linear Transformers with the Delta Rule over Sequence Length",
  arXiv:2406.06484.
- Gated DeltaNet: Yang et al., "Gated Delta Networks: Improving Mamba2 with Delta Rule", arXiv:2412.06464.
- KDA: Kimi Team, "Kimi Linear: An Expressive, Efficient Attention Architecture", arXiv:2510.26692.
"""
