"""Figures published by Zheng et al. (2023) for Vicuna-7B. A cell that is not here stays blank."""

# Table 3, on the first 1,008 validation prompts.
PERCEPTION: dict[str, dict[str, float]] = {
    "po": {"published_error": 193},
    "lora": {"published_error": 63, "published_acc50": 0.56, "published_acc100": 0.81},
}

# Tables 4 and 5: speed over vanilla batches, by our rows' names.
SPEEDUP = {
    "paper": 1.86,
    "oracle": 2.07,
    "pooling": 1.61,
    "len_token": 1.72,
    "po": 1.15,
    "lora": 1.86,
    "mean_target": 1.45,
    "max_target": 1.86,
    "sorted": 1.42,
    "sorted+fcr": 1.44,
    "sorted+fcr+vbs": 1.82,
    "sorted+binning": 1.30,
    "sorted+binning+fcr": 1.52,
    "sorted+binning+fcr+vbs": 1.86,
}
