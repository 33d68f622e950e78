from alignment.specs import Rows, Stage

KTO = Stage(
    name="kto",
    summary="align on answers marked good or bad",
    rows=Rows.LABELLED,
    trainer="alignment.training.stages.kto:Kto",
    losses=("kto", "apo_zero_unpaired"),
    measured="whether training made good held-out answers more likely than bad ones",
    reference=True,
    scores_mismatched=True,
    trl_fields=("activation_offloading", "router_aux_loss_coef"),
)
