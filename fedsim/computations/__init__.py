"""What a scenario can run: training, analyses, synthesis, or a computation of your own."""
