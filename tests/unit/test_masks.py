"""The spellings of a secret that the mask knows."""

import base64

from tidegate.project.secrets import Mask


def test_the_mask_knows_encoded_and_split_secrets():
    key = "-----BEGIN KEY-----\nAAAABBBBCCCC\n-----END KEY-----"
    mask = Mask(frozenset({"p@ss word", "p@ss", key}))
    encoded = base64.b64encode(b"p@ss word").decode()
    assert mask(f"p@ss word p%40ss+word {encoded} AAAABBBBCCCC") == "*** *** *** ***"
    assert Mask(frozenset())("plain") == "plain"


def test_the_mask_knows_a_secret_address_that_a_library_has_tidied():
    mask = Mask(frozenset({"https://bot:long-password@Chat.test:443/services/T0K3N?key=a b c d e"}))
    assert (
        mask("https://chat.test/services/T0K3N?key=a%20b%20c%20d%20e") == "https://chat.test***?***"
    )
    assert mask("long-password") == "***"
