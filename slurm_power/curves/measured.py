"""Curves that others have measured, rounded.

MEASURED is Emerald AI's, from a cluster of 256 GPUs of 400 W, reported to be A100s: data/dvfs_sweep.csv in
github.com/ai-emerald/emerald-ai-demo-may-2025 (Apache-2.0), which goes with arXiv 2507.00909.

ZEUS is the Zeus project's: examples/research_reproducibility/zeus_nsdi23/trace in github.com/ml-energy/zeus
(Apache-2.0). They are ResNet-50 on ImageNet at batch size 256, and BERT on SQuAD at batch size 32.
"""

from slurm_power.curves.curve import Curve

_CAPS_W = (100, 200, 250, 300, 350, 400)

MEASURED = (
    Curve("pt_mpt_13b_lg", _CAPS_W, (0.191, 0.624, 0.781, 0.860, 0.921, 1), (102, 196, 245, 291, 337, 382)),
    Curve("pt_mpt_13b_sm", _CAPS_W, (0.191, 0.638, 0.783, 0.866, 0.912, 1), (103, 195, 243, 287, 331, 377)),
    Curve("pt_mpt_7b_fast", _CAPS_W, (0.175, 0.626, 0.787, 0.874, 0.935, 1), (100, 198, 247, 296, 343, 388)),
    Curve("ft_llama_8b_dolly", _CAPS_W, (0.241, 0.807, 0.904, 0.951, 0.980, 1), (100, 196, 244, 288, 321, 346)),
    Curve("ft_llama_8b_p3", _CAPS_W, (0.228, 0.784, 0.878, 0.937, 0.967, 1), (100, 195, 240, 286, 317, 343)),
    Curve("infer_llama_8b", _CAPS_W, (0.225, 0.781, 0.871, 0.931, 0.976, 1), (98, 195, 242, 289, 333, 368)),
)

_V100_W = (100, 125, 150, 175, 200, 225, 250)
_A40_W = (*_V100_W, 275, 300)

ZEUS = (
    Curve("v100_resnet50", _V100_W, (0.518, 0.694, 0.847, 0.912, 0.950, 0.981, 1), (98, 122, 145, 166, 185, 205, 220)),
    Curve("v100_bert", _V100_W, (0.484, 0.634, 0.780, 0.894, 0.940, 0.976, 1), (99, 122, 146, 171, 191, 213, 228)),
    Curve(
        "a40_resnet50",
        _A40_W,
        (0.363, 0.399, 0.608, 0.818, 0.933, 0.984, 0.995, 0.997, 1),
        (121, 126, 145, 160, 178, 196, 215, 231, 235),
    ),
    Curve(
        "a40_bert",
        _A40_W,
        (0.246, 0.382, 0.573, 0.786, 0.885, 0.940, 0.973, 0.996, 1),
        (106, 123, 145, 167, 189, 210, 232, 251, 267),
    ),
)

CREDITS = {
    **dict.fromkeys(MEASURED, "Emerald AI (arXiv 2507.00909, Apache-2.0), on GPUs reported to be A100s"),
    **dict.fromkeys(ZEUS, "the Zeus project (github.com/ml-energy/zeus, Apache-2.0)"),
}
