import sys

import transformers
from cases import BATCH, Data, Network, loss_of

case, bad_batch = sys.argv[1], int(sys.argv[2])


class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, frames = inputs.pop("labels"), inputs.pop("frames")
        return loss_of(case, model(**inputs), labels, frames)

    def _get_train_sampler(self, *arguments):
        return range(len(self.train_dataset))


transformers.set_seed(0)
arguments = transformers.TrainingArguments(
    "trained",
    per_device_train_batch_size=BATCH,
    gradient_accumulation_steps=2,
    num_train_epochs=1,
    remove_unused_columns=False,
    use_cpu=True,
)
Trainer(Network(case), arguments, train_dataset=Data(case, bad_batch)).train()
