"""Define what the tasks on running text share: their options, and the tokens of each split."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from zoo.data.codecs.text import Text
from zoo.data.codecs.tokenizers import Bytes, Subwords
from zoo.data.schema.decide import decide_schema, holds_plain_text
from zoo.data.schema.input_kinds import InputOptions
from zoo.data.schema.schema import Roles, Schema
from zoo.data.sources import hub
from zoo.data.sources.corpus import Corpus
from zoo.data.splits import SPLITS
from zoo.data.splitting.history import History
from zoo.data.text import PlainText, RecordText, records_fingerprint
from zoo.data.tokens import Tokens
from zoo.tasks.base import Findings
from zoo.tasks.files import FileTask
from zoo.utils.errors import InputError, check_positive

WIKITEXT = "Salesforce/wikitext/wikitext-2-raw-v1"


class TextTask(FileTask):
    """A TextTask trains on running text, or on the texts of records joined together.

    Args:
        path: Text files, or a table or FASTA file as for `classify`, or a folder of either.
        dataset: Without `path`: a data set on the Hub, as OWNER/NAME or OWNER/NAME/FOLDER.
        as_text: Read the files as they are, and not as records. None does so for text files, and for Parquet files
            with a `text` column and none for labels, splits or groups.
        tokenizer: A `tokenizer.json`, its folder, or a model on the Hub. None takes bytes.
        length: The tokens of a window.
        **files: How to read records.
    """

    media = ("text",)

    def __init__(
        self,
        *,
        path: Path | None = None,
        dataset: str = WIKITEXT,
        as_text: bool | None = None,
        tokenizer: str | None = None,
        length: int = 128,
        **files: Any,
    ) -> None:
        super().__init__(path=path, dataset=dataset, **files)
        check_positive(length=length)
        self.as_text, self.tokenizer_name, self.seq_len = as_text, tokenizer, length
        if as_text and self._asks_for_records:
            raise InputError("Plain text (as_text=true) takes no columns, format, test_path or validation_path.")

    @property
    def inputs(self) -> Text:
        """Return the codec that turns text into tokens."""
        inputs = self.data_schema().inputs
        assert isinstance(inputs, Text)
        return inputs

    @property
    def tokenizer(self) -> Bytes | Subwords:
        return self.inputs.coder

    @property
    def vocab(self) -> int:
        return self.inputs.vocab

    def fingerprint(self) -> str | None:
        return None if self.path is None else self._fingerprint(self.inputs)

    def loaded_digest(self, load: Any) -> str | None:
        """Hash what the fingerprint leaves out: the tokenizer's rules, and a data set on the Hub that could change."""
        is_on_hub = self.path is None and self.dataset != WIKITEXT
        parts = [self.tokenizer.key, self._fingerprint(Text(letters=self.inputs.letters)) if is_on_hub else None]
        return " ".join(part[:16] for part in parts if part) or None

    def inspect_data(self) -> Findings:
        return Findings(self.seq_len, {"as_text": self._is_plain})

    def data_schema(self) -> Schema:
        return self.prior.schema or self._new_schema

    def data_history(self) -> History:
        return self.text.history

    def data_notes(self) -> list[str]:
        return [] if self._is_plain else super().data_notes()

    def read_tokens(self, size: int) -> dict[str, Tokens]:
        """Return the tokens of each split, which must hold at least one window of this size."""
        tokens = {split: Tokens(self.text, split, self.tokenizer) for split in SPLITS}
        for split, text in tokens.items():
            if len(text) < size:
                new = " that no earlier run was trained on" if len(self.prior.history().train) else ""
                cause = f"The {split} text has {len(text):,} tokens{new}, and an example needs {size:,}."
                raise InputError(f"{cause} Use more data, or lower task.length.")
        return tokens

    @cached_property
    def text(self) -> PlainText | RecordText:
        if self._is_plain:
            return PlainText(self._corpus, self.prior.history())
        text = RecordText(self.sources, self.data_schema(), self.prior.history())
        if self.prior.schema is None:
            text.pieces.check_groups()
        return text

    @cached_property
    def root(self) -> Path:
        if self.path is None and (self.as_text or self.dataset == WIKITEXT):
            return hub.download(self.dataset or "", [".parquet"])
        return super().root

    @property
    def _asks_for_records(self) -> bool:
        return bool(self.asked.columns or any(self.held_out.values()) or self.reading.format or self.reading.reference)

    @cached_property
    def _is_plain(self) -> bool:
        if self.as_text is not None or self._asks_for_records:
            return bool(self.as_text)
        is_wikitext = self.path is None and self.dataset == WIKITEXT
        return is_wikitext or not self.root.exists() or holds_plain_text(self.root, self.reading)

    @cached_property
    def _new_schema(self) -> Schema:
        if self._is_plain:
            return Schema(Roles(input=("text",)), self.prior.tokenized(Text(), self.tokenizer_name))
        schema = decide_schema(self.sources[0], self.asked, InputOptions(), None, self.prior.base)
        if not isinstance(schema.inputs, Text):
            raise InputError(f"This task needs text or letters, and {self.root} holds {schema.inputs.describe()}.")
        return replace(schema, inputs=self.prior.tokenized(schema.inputs, self.tokenizer_name))

    @cached_property
    def _corpus(self) -> Corpus:
        return Corpus(self.root, self.reading.encoding)

    def _fingerprint(self, inputs: Text) -> str:
        if self._is_plain:
            return self._corpus.fingerprint(inputs.coder.names)
        return records_fingerprint(self.sources, self.data_schema().roles, inputs)
