"""From a recipe's [model] to the model's source."""

from truemesh.models.source import ModelSource, find_model
from truemesh.run.recipe import ModelTable


def find_source(table: ModelTable) -> ModelSource:
    return find_model(table.name, table.tokenizer, table.chat_template, table.new_tokens, table.pretrained)
