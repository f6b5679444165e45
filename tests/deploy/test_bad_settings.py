"""What an operator is told about settings that cannot work."""

import pytest
from pydantic import ValidationError

from opserve_service.settings import Settings


@pytest.mark.parametrize("given", [{"api_key": "s3cret", "no_auth": True}, {"api_key": "s3cret words"}])
def test_a_refusal_does_not_quote_the_key(given):
    with pytest.raises(ValidationError) as refusal:
        Settings(**given)
    assert "s3cret" not in str(refusal.value)
