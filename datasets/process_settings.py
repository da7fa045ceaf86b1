"""Process-wide settings of third-party libraries, including the opt-out from their telemetry.

Only Ageline's own processes apply them; importing Ageline does not.
"""

import os
import warnings

TELEMETRY_OPT_OUT_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "GX_ANALYTICS_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def disable_telemetry() -> None:
    """Set the opt-out variables. Call this before importing any library that reads them."""
    os.environ.update(TELEMETRY_OPT_OUT_VARIABLES)


def configure_process() -> None:
    """Disable telemetry, and Pillow's pixel limit and warnings."""
    from PIL import Image

    disable_telemetry()
    Image.MAX_IMAGE_PIXELS = None  # `image.MAX_PIXELS` replaces it, and is high enough for 200-megapixel cameras.
    warnings.filterwarnings("ignore", module=r"PIL\.")  # Pillow warns about unusual metadata in valid images.
