"""The words of the `mlx` layout."""

MLX, QUANTIZATION, GROUP_SIZE = "mlx", "quantization", "group_size"
MLX_LM, MLX_VLM = "mlx-lm", "mlx-vlm"
RECIPES = {"mixed_2_6": (2, 6), "mixed_3_4": (3, 4), "mixed_3_6": (3, 6), "mixed_4_6": (4, 6)}
QUANTS = ("q2", "q3", "q4", "q5", "q6", "q8", "mxfp4", "nvfp4", "mxfp8", *RECIPES)
