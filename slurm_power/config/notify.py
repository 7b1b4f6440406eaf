"""The config's description of where events are sent."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from slurm_power.config.meters import SecretFile, Url
from slurm_power.config.types import AbsolutePath, CaseBlind, Listed, Name, Seconds, Section, check_name

MAX_TARGETS = 16


Kinds = Annotated[tuple[Annotated[Name, CaseBlind], ...], Listed, Field(min_length=1)]
ShortName = Annotated[str, Field(max_length=64), AfterValidator(check_name)]


class Notify(Section):
    """A target that the recorder sends events to. See [notifications](../monitoring.md#notifications)."""

    name: ShortName = Field(description="What logs call it. A target with a new name starts afresh.")
    type: Annotated[Literal["json", "slack", "pagerduty", "alertmanager"], CaseBlind] = Field(
        description="`json`, `slack`, `pagerduty` or `alertmanager`."
    )
    url: Url | None = Field(None, description="A URL with no secret in it. For `pagerduty`, unset is its US region.")
    url_file: SecretFile | None = Field(None, description="A root-only file that holds the URL, in place of `url`.")
    routing_key_file: SecretFile | None = Field(
        None, description="For `pagerduty`: a root-only file that holds the integration key."
    )
    token_file: SecretFile | None = Field(None, description="A root-only file that holds a bearer token.")
    min_severity: Annotated[Literal["info", "warning", "critical"], CaseBlind] | None = Field(
        None, description="`info`, `warning` or `critical`. Unset: `critical` for `pagerduty`, else `warning`."
    )
    kinds: Kinds | None = Field(None, description="Only these kinds of event, and what resolves them.")
    cluster: ShortName | None = Field(None, description="What messages call this cluster. Unset: the recorder's host.")
    ca_file: AbsolutePath | None = Field(None, description="The CA of the server, in PEM. Unset: the system's CAs.")
    proxy: Url | None = Field(None, description="An HTTP proxy, such as `http://proxy:3128`.")
    timeout_s: Seconds = Field(10, description="How long the server may stay silent.")
    resend_s: Seconds = Field(60, description="For `alertmanager`: time between repeats of the open alerts.")

    @model_validator(mode="before")
    @classmethod
    def _shows_no_secret(cls, table: object) -> object:
        """First, since the message about a malformed URL would repeat it."""
        if isinstance(table, dict) and "url" in table:
            is_slack = str(table.get("type")).strip().lower() == "slack"
            if is_slack or any(sign in str(table["url"]) for sign in ("@", "?", "hooks.slack.com")):
                raise ValueError(
                    "url holds a secret, a login or a query, and every user can read this file; "
                    "put the URL in a root-only file, and name that in url_file"
                )
        return table

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.url and self.url_file:
            raise ValueError("url does not go with url_file; remove one or the other")
        if self.type == "pagerduty" and not self.routing_key_file:
            raise ValueError("pagerduty needs routing_key_file; add it")
        if self.type != "pagerduty" and not (self.url or self.url_file):
            raise ValueError(f"{self.type} needs {'' if self.type == 'slack' else 'url or '}url_file; add it")
        for key, owner in (("routing_key_file", "pagerduty"), ("resend_s", "alertmanager")):
            if key in self.model_fields_set and self.type != owner:
                raise ValueError(f"{key} is for {owner}, not {self.type}; remove it")
        return self

    @property
    def lowest_severity(self) -> Literal["info", "warning", "critical"]:
        return self.min_severity or ("critical" if self.type == "pagerduty" else "warning")

    @property
    def can_page(self) -> bool:
        return self.type in ("pagerduty", "alertmanager")


def _few_and_distinct(targets: tuple[Notify, ...]) -> tuple[Notify, ...]:
    if len(targets) > MAX_TARGETS:
        raise ValueError(f"there are {len(targets)} targets; keep at most {MAX_TARGETS}")
    for name, count in Counter(target.name for target in targets).items():
        if count > 1:
            raise ValueError(f'{count} targets are named "{name}"; give each its own name')
    return targets


Targets = Annotated[tuple[Notify, ...], AfterValidator(_few_and_distinct)]
