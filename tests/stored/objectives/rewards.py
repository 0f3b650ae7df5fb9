def berth(prompts, berth):
    return [float(prompt == f"Boat {own}?") for prompt, own in zip(prompts, berth, strict=True)]
