"""M2M100 and NLLB."""

from specdec.engines.bundle.manifest import Positive
from specdec.export.checkpoints.families.bart import Architecture, BartConfig, bart_like, fairseq_sinusoids


class M2M100Config(BartConfig):
    vocab_size: Positive = 128112
    activation_function: str = "relu"
    scale_embedding: bool = True


M2M100 = bart_like(
    M2M100Config,
    Architecture(fairseq_sinusoids, norm_first=True, embedding_norm=False, last_norm=True),
    decoder_start_token_id=2,
    eos_token_id=2,
)
