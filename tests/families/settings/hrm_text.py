"""HRM-Text's tiny model has two layers in each stack."""

CONFIGS = {"hrm_text": {"H_cycles": 2, "L_cycles": 3, "embedding_scale": 7.0, "prefix_lm": False}}
IGNORED = {"hrm_text": ("L_bp_cycles",)}
NEWER = {"hrm_text": {}}
