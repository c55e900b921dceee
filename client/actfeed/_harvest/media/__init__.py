"""Takes images and audio through a model's own processor, and through the model."""

from actfeed._harvest.media.audio import Audio
from actfeed._harvest.media.batcher import MediaBatcher
from actfeed._harvest.media.encoder import MediaEncoder
from actfeed._harvest.media.images import Images
from actfeed._harvest.media.medium import Medium

MEDIA: dict[str, type[Medium]] = {"images": Images, "audio": Audio}
"""By the option that gives them."""

__all__ = ["MEDIA", "MediaBatcher", "MediaEncoder", "Medium"]
