"""What a run decides before its first round, and must find unchanged when it is resumed."""

import secrets
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, Field

from fedsieve.common.data import Dataset, Schema
from fedsieve.common.data.disclosure import without_rare_names
from fedsieve.common.settings import SchemaSettings
from fedsieve.common.storage.files import FORMAT
from fedsieve.server.run.migrations import schema_of_format

Role = Literal["splitting", "training"]


class Setup(BaseModel):
    """It is kept in the run's state folder, and is never sent."""

    began_in: int = FORMAT
    """The format of the release that began the run."""
    began_with: dict[str, Any] = {}
    """For an earlier format: the settings that its `auto` chose."""
    secret: int = Field(default_factory=lambda: secrets.randbits(128), repr=False)
    """Fixes all that clients must not be able to work out, such as which samples are members."""
    schemas: dict[Role, Schema] = {}

    @property
    def reads_dates(self) -> bool:
        return self.began_in > 1

    @property
    def is_discreet(self) -> bool:
        """Earlier formats sent the clients rare values, and plain hashes of users."""
        return self.began_in > 2

    def schema_for(
        self, role: Role, data: Dataset, labels: Iterable[str | int], settings: SchemaSettings
    ) -> Schema:
        """It is fitted once, so a later release may fit otherwise and still resume the run."""
        if role not in self.schemas:
            self.schemas[role] = (
                Schema.fit(data, labels, settings)
                if self.is_discreet
                else schema_of_format(self.began_in, data, labels, settings)
            )
        return self.schemas[role]

    def public(self, schema: Schema, data: Dataset) -> Schema:
        """What may be handed out of a schema that was fitted on `data`."""
        if self.is_discreet:
            return schema
        columns = [without_rare_names(column, data) for column in schema.columns]
        return schema.model_copy(update={"columns": columns})
