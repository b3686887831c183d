"""When an idle webhook is deactivated or deleted, with a given clock."""

from datetime import timedelta

from tests.harness.contexts import NOON
from tests.harness.stack import flow
from tidegate.model import affected, changes
from tidegate.model.catalog import Catalog
from tidegate.model.catalog_fold import evolve
from tidegate.model.events import FlowActivated, FlowDeactivated, WebhookDeactivated, WebhookDeleted
from tidegate.project import project_file
from tidegate_queue import idle_webhooks

DAY = timedelta(days=1)
HOOK = '[webhooks.a]\npath = "a"\npublic = true\n'


def applied(catalog, toml, now):
    places = {name: {} for name in catalog.flows}
    wanted, backlog = project_file.parse(toml), affected.QueueState(0, (), places)
    return then(
        catalog, changes.decide(catalog, wanted, backlog, now, force=False, discard_waiting=False)
    )


def then(catalog, event):
    return evolve(catalog, event, catalog.revision + 1)


def decided(catalog, days):
    return idle_webhooks.decide(catalog, catalog.webhooks["a"], NOON + days * DAY)


def test_an_unattached_webhook_is_deactivated_then_deleted_unless_a_flow_revives_it():
    catalog = applied(
        applied(Catalog(), HOOK, NOON), HOOK + 'description = "saved again"', NOON + DAY
    )
    assert decided(catalog, 4.9) is None
    catalog = then(catalog, event := decided(catalog, 5))
    assert isinstance(event, WebhookDeactivated)
    assert decided(catalog, 34.9) is None
    assert isinstance(decided(catalog, 35), WebhookDeleted)
    revived = applied(catalog, flow("a"), NOON + 6 * DAY)
    assert (revived.closed, decided(revived, 999)) == ({}, None)


def test_a_webhook_of_inactive_flows_is_deactivated_but_never_deleted():
    catalog = applied(Catalog(), flow("a"), NOON)
    flow_id = catalog.flows["a"].id
    catalog = then(catalog, FlowDeactivated("a", flow_id, "by hand", NOON + DAY))
    assert decided(catalog, 30.9) is None
    catalog = then(catalog, decided(catalog, 31))
    assert (len(catalog.closed), decided(catalog, 999)) == (1, None)
    assert then(catalog, FlowActivated("a", flow_id, NOON)).closed == {}
