"""Classifies download errors, and defines the retry policy of every download."""

import re

from ...schemas.reasons import Reason, Rejected

FIRST_RETRY_DELAY_S = 0.5
MAX_DETAIL_LENGTH = 300
PERMANENT_REASONS = (Reason.REMOVED, Reason.PRIVATE, Reason.TOO_LARGE, Reason.NO_VIDEO)
# The first match wins. Rate limits come first, because a site also tells a throttled client to sign in, or that the
# video is unavailable. For the same reason, "unavailable" alone matches nothing and counts as a transient failure.
_ERROR_REGEX_BY_REASON = {
    Reason.RATE_LIMITED: r"http error 429|too many requests|rate.?limit|try again later|not a bot|captcha",
    Reason.PRIVATE: r"private video|video is private",
    Reason.REMOVED: r"http error (404|410|451)|been (removed|deleted|terminated)|no longer available|does not exist"
    r"|copyright (claim|grounds)|in your country|from your location",
    Reason.LOGIN_REQUIRED: r"http error 401|sign in|log ?in|registered users|members.only|join this channel|password",
    Reason.NO_VIDEO: r"unsupported url|drm.protected|no video could be found",
}


class RetryLaterError(Rejected):
    """A failure that may not recur in a later build, but is not retried in this one."""


def get_retry_delay(error: Rejected, attempt: int, max_retries: int) -> float | None:
    """Return the seconds to wait after `error` in the zero-based `attempt`, or None if it must not be retried."""
    if not error.retryable or isinstance(error, RetryLaterError) or attempt >= max_retries:
        return None
    return FIRST_RETRY_DELAY_S * 2**attempt


def classify_download_error(error_text: str, allow_permanent: bool = True) -> Rejected:
    """Return the rejection that `error_text`, from yt-dlp or of the form `HTTP Error 404`, stands for.

    With `allow_permanent=False`, each of PERMANENT_REASONS becomes `download_failed`. Only a video's own page can show
    that the video is permanently unavailable, so searches and requests for its stream pass False.
    """
    text = re.sub(r"\x1b\[[0-9;]*m|^ERROR: (\[\S+\] \S+: )?", "", error_text)
    text = re.split(r" \(caused by |; please report |\s+Use --", text)[0]
    text_without_urls = re.sub(r"\S+://\S+", "", text).casefold()  # A URL could contain any of the keywords.
    reason = next(
        (reason for reason, regex in _ERROR_REGEX_BY_REASON.items() if re.search(regex, text_without_urls)),
        Reason.DOWNLOAD_FAILED,
    )
    if not allow_permanent and reason in PERMANENT_REASONS:
        reason = Reason.DOWNLOAD_FAILED
    detail = re.sub(r" at 0x[0-9a-f]+", "", " ".join(text.split()))[:MAX_DETAIL_LENGTH]
    return Rejected(reason, detail)
