"""From the files people have to the token ids that the trainer gets."""
