"""What a module logs with `self.log` stands in the row of the same step as what the callbacks log."""

import pytest
import torch

from lightning_cosmos.callbacks import Checkpointer, GradClip, LossRecord, OptimizerMonitor
from lightning_cosmos.checkpoints import find_checkpoint
from lightning_cosmos.loggers import JSONLLogger
from tests.commands import column
from tests.toy import Toy, make_trainer, toy_loader


class Logging(Toy):
    def training_step(self, batch, batch_idx):
        self.log("update", self.global_step + 1.0)
        self.log("their_loss", loss := super().training_step(batch, batch_idx))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("validated_at", float(self.global_step))

    def on_train_epoch_end(self):
        self.log("ended_at", float(self.global_step))


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("kind", [LossRecord, GradClip, OptimizerMonitor])
def test_steps_validations_and_epochs_in_any_logger(kind, accumulation):
    trainer = make_trainer(kind(), max_epochs=2, accumulate_grad_batches=accumulation)
    trainer.fit(Logging(), toy_loader(16 * accumulation), toy_loader(4))
    rows = trainer.logger
    assert rows.column("update") == {2: 2, 4: 4, 6: 6, 8: 8} and list(rows.rows) == [2, 4, 6, 8]
    assert rows.column("validated_at") == rows.column("ended_at") == {4: 4, 8: 8}


def test_a_resumed_run_has_each_loss_once_beside_ours(tmp_path):
    for steps in (3, 7):
        options = {"default_root_dir": tmp_path, "logger": JSONLLogger(tmp_path), "log_every_n_steps": 1}
        trainer = make_trainer(LossRecord(), GradClip(), Checkpointer(), max_steps=steps, **options)
        trainer.fit(Logging(), toy_loader(), ckpt_path=find_checkpoint(tmp_path))
    assert list(column(tmp_path, "their_loss")) == [1, 2, 3, 4, 5, 6, 7]
    assert column(tmp_path, "their_loss") == pytest.approx(column(tmp_path, "train/loss"))


@pytest.mark.parametrize("counted, steps", [(True, [2, 4, 6]), (False, [0, 1, 2])])
def test_two_optimizers(counted, steps):
    class Manual(Toy):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.log("batch", float(batch_idx))
            for optimizer in self.optimizers(use_pl_optimizer=counted):
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[index].parameters()) for index in (0, 2)]

    trainer = make_trainer(OptimizerMonitor(), log_every_n_steps=1)
    trainer.fit(Manual(), toy_loader(12))
    assert trainer.logger.column("batch") == dict(zip(steps, range(3), strict=True))


def test_with_no_rows_of_ours_lightnings_numbers_stay(tmp_path):
    trainer = make_trainer(Checkpointer(), default_root_dir=tmp_path, max_steps=4)
    trainer.fit(Logging(), toy_loader())
    assert trainer.logger.column("update") == {1: 2, 3: 4}
