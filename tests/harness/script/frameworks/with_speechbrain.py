import speechbrain
from common import args, loss_of, make_loader, make_model, make_optimizer, make_schedule


class Tagger(speechbrain.Brain):
    def compute_forward(self, batch, stage):
        return self.modules.net(batch[0].to(self.device))

    def compute_objectives(self, predictions, batch, stage):
        return loss_of(predictions, batch[1].to(self.device))

    def on_fit_start(self):
        super().on_fit_start()
        self.schedule = make_schedule(self.optimizer)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if should_step:
            self.schedule.step()


options = {"device": "cuda:0", "precision": args.precision, "grad_accumulation_factor": args.accumulation}
Tagger({"net": make_model()}, make_optimizer, run_opts=options).fit(range(args.epochs), make_loader())
