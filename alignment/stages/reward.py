from alignment.specs import Head, Rows, Stage

REWARD = Stage(
    name="reward",
    title="Reward model",
    summary="train a reward model on pairs",
    rows=Rows.PAIRS,
    head=Head.SCORE,
    trainer="alignment.training.stages.reward:Reward",
    losses=("pairwise",),
    measured="how often the model ranks held-out pairs as their labels do",
    trl_fields=("activation_offloading", "center_rewards_coefficient"),
)
