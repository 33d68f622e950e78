from alignment.specs import Rows, Stage

SFT = Stage(
    name="sft",
    summary="fine-tune on conversations",
    rows=Rows.CONVERSATIONS,
    trainer="alignment.training.stages.sft:Sft",
    losses=("nll", "dft"),
    measured="how well the model predicts held-out answers",
    trl_fields=("activation_offloading", "router_aux_loss_coef"),
)
