"""What the gateway relies on a Buzz relay to do. Set BUZZ_TEST_RELAY_URL to ask a real one."""

import base64
import json
import time
import uuid

import msgspec
import pytest

from gateway.nostr.attestation import attest, attested_owner
from gateway.nostr.event import is_authentic
from gateway.nostr.keys import Keys
from tests.support.person import Person, RelayRefusal

# The relay checks the form of NIP-44 text, and cannot read it.
CIPHERTEXT = base64.b64encode(b"\x02" + bytes(98)).decode()
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


@pytest.fixture
def owner(any_relay_url):
    return Person(Keys.generate(), any_relay_url)


@pytest.fixture
def stranger(any_relay_url):
    return Person(Keys.generate(), any_relay_url)


@pytest.fixture
def agent(any_relay_url, owner):
    keys = Keys.generate()
    return Person(keys, any_relay_url, attest(owner.keys, keys.pubkey))


@pytest.fixture
async def channel(owner, agent):
    channel = await owner.create_channel(private=True)
    await owner.add_member(channel, agent.keys)
    return channel


def chat(*channels, **more):
    return {"kinds": [9], "#h": list(channels), **more}


def notices(person):
    return {"kinds": [44100, 44101], "#p": [person.pubkey]}


def texts(events):
    return [event.content for event in events]


async def refusal(call):
    with pytest.raises(RelayRefusal) as caught:
        await call
    return caught.value.status, caught.value.message


async def information(person):
    return json.loads(await person.request("GET", "/", None, {"Accept": "application/nostr+json"}))


class TestAccess:
    async def test_nip11_names_the_key_behind_channel_events(self, agent, channel):
        document = await information(agent)
        (members,) = await agent.query({"kinds": [39002], "#p": [agent.pubkey]})

        assert document["software"] == "https://github.com/block/buzz"
        assert (members.pubkey, members.value("d")) == (document["self"], channel)
        assert is_authentic(members)

    async def test_an_unknown_host_has_no_community_but_still_gets_nip11(self, owner):
        host = {"Host": "elsewhere.invalid"}

        assert await owner.request("GET", "/info", None, host)
        assert await refusal(owner.request("POST", "/query", b"[]", host)) == (
            404,
            "relay: no community is configured for this host",
        )

    async def test_an_http_token_is_good_for_one_url_one_body_and_one_use(self, owner):
        url, body = f"{owner.http_url}/query", b'[{"kinds":[0],"limit":0}]'

        def ask(token):
            return owner.request("POST", "/query", body, {"Authorization": token})

        token = owner.http_token(url, body)
        assert await ask(token) == b"[]"
        assert await refusal(ask(token)) == (401, "NIP-98: replay detected")
        assert await refusal(ask("")) == (401, "missing Nostr auth")
        assert "payload tag SHA-256 mismatch" in (await refusal(ask(owner.http_token(url, b"[]"))))[1]
        assert f"expected `{url}`" in (await refusal(ask(owner.http_token(url + "x", body))))[1]

    async def test_a_socket_carries_one_identity(self, owner, agent, channel):
        async with agent.listen() as socket:
            second_login = await socket.publish(owner.sign(22242), verb="AUTH")
            borrowed = await socket.publish(owner.sign(9, "hi", [["h", channel]]))

        assert second_login == (False, "auth-required: already authenticated")
        assert borrowed == (False, "invalid: event pubkey does not match authenticated identity")

    @pytest.mark.parametrize("wanted", [{"kinds": [44100]}, {"limit": 1}])
    async def test_gated_kinds_need_a_p_filter_naming_the_reader(self, owner, wanted):
        assert await refusal(owner.query(wanted)) == (
            403,
            "restricted: p-gated kinds require #p tag matching your pubkey",
        )
        async with owner.listen() as socket:
            _, reason = await refusal(socket.subscribe(wanted))
        assert reason == "restricted: p-gated events require #p matching your pubkey"

    async def test_a_private_channel_is_closed_to_strangers(self, owner, stranger, channel):
        await owner.say(channel, "secret")

        assert await stranger.query(chat(channel)) == []
        assert await refusal(stranger.say(channel, "hi")) == (400, "restricted: not a channel member")
        async with stranger.listen() as socket:
            assert (await refusal(socket.subscribe(chat(channel))))[1] == "restricted: not a channel member"


class TestSubscriptions:
    async def test_limit_zero_gives_no_history_but_stays_live(self, owner, agent, channel):
        await owner.say(channel, "before")
        async with agent.listen(chat(channel, limit=0)) as socket:
            assert socket.received == []
            await owner.say(channel, "after")
            assert texts(await socket.events()) == ["after"]

    async def test_since_also_filters_live_events(self, owner, agent, channel):
        now = int(time.time())
        async with agent.listen(chat(channel, since=now - 10)) as socket:
            await owner.say(channel, "backdated", at=now - 11)
            await owner.say(channel, "on the bound", at=now - 10)
            assert texts(await socket.events()) == ["on the bound"]

    async def test_one_filter_without_a_channel_makes_the_whole_req_global(self, owner, agent, channel):
        await owner.say(channel, "history")
        async with agent.listen(chat(channel), {"kinds": [0], "authors": [owner.pubkey]}) as socket:
            await owner.say(channel, "never pushed")
            await owner.set_profile()
            assert texts(await socket.events(2)) == ["history", "{}"]

    async def test_one_req_hears_several_channels_and_skips_unreadable_ones(self, owner, agent, channel):
        other = await owner.create_channel()
        async with agent.listen(chat(channel), chat(other, str(uuid.uuid4()))) as socket:
            await owner.say(channel, "one")
            await owner.say(other, "two")
            assert sorted(texts(await socket.events(2))) == ["one", "two"]

    async def test_overlapping_filters_repeat_an_event_over_http_only(self, owner, agent, channel):
        event = await owner.say(channel, "hi", to=agent.keys)
        filters = chat(channel), chat(channel, **{"#p": [agent.pubkey]})

        assert await agent.query(*filters) == [event, event]
        assert await agent.post("/count", filters) == {"count": 2}
        async with agent.listen(*filters) as socket:
            assert socket.received == [event]

    async def test_channels_are_summed_over_filters_up_to_128(self, agent, channel):
        half = chat(channel, *(str(uuid.uuid4()) for _ in range(63)))
        over = half, half, chat(channel)

        assert await agent.query(half, half) == []
        assert await refusal(agent.query(*over)) == (400, "too many explicit channels")
        async with agent.listen(half, half) as socket:
            assert (await refusal(socket.subscribe(*over)))[1] == "restricted: too many explicit channels"

    async def test_eleven_filters_get_only_a_notice_on_the_socket(self, agent, channel):
        filters = [chat(channel)] * 11

        assert await agent.query(*filters) == []
        async with agent.listen() as socket:
            await socket.send("REQ", "many", *filters)
            assert (await socket.frame("NOTICE"))[1].endswith("REQ contains 11 filters, maximum is 10")

    async def test_every_close_is_answered_with_an_empty_reason(self, agent):
        async with agent.listen() as socket:
            await socket.send("CLOSE", "unknown")
            assert await socket.frame("CLOSED") == ["CLOSED", "unknown", ""]

    async def test_reactions_and_deletions_match_the_channel_of_their_target(self, owner, agent, channel):
        wanted = {"kinds": [5, 7], "#h": [channel]}
        event = await owner.say(channel, "hi")
        async with agent.listen(wanted) as socket:
            reaction = await owner.react(event)
            assert await agent.query(wanted) == [reaction]
            removal = await owner.delete(reaction)
            assert {each.id for each in await socket.events(2)} == {reaction.id, removal.id}

        assert (reaction.channel, removal.channel) == (None, None)
        assert await agent.query(wanted) == [removal]

    async def test_a_resent_event_is_not_pushed_again(self, owner, agent, channel):
        async with agent.listen(chat(channel)) as socket:
            await owner.publish(await owner.say(channel, "one"))
            await owner.say(channel, "two")
            await socket.events(2)
            assert sorted(texts(socket.received)) == ["one", "two"]


class TestQueries:
    async def test_keyset_paging_walks_through_one_second(self, owner, agent, channel):
        now = int(time.time())
        older = await owner.say(channel, "older", at=now - 1)
        tied = [await owner.say(channel, "tied", at=now) for _ in range(5)]

        seen, cursor = [], {}
        for _ in range(3):
            seen += await agent.query(chat(channel, limit=2, **cursor))
            cursor = {"until": seen[-1].created_at, "before_id": seen[-1].id}

        assert seen == [*sorted(tied, key=lambda event: event.id), older]
        assert await agent.query(chat(channel, **cursor)) == []
        assert await refusal(agent.query(chat(channel, before_id=older.id))) == (
            400,
            "before_id requires until to be set",
        )

    async def test_only_a_single_p_value_is_applied_before_the_limit(self, owner, agent, stranger, channel):
        mention = await owner.say(channel, "mention", to=agent.keys, at=time.time() - 5)
        await owner.say(channel, "newer")

        assert await agent.query(chat(channel, limit=1, **{"#p": [agent.pubkey]})) == [mention]
        assert await agent.query(chat(channel, limit=1, **{"#p": [agent.pubkey, stranger.pubkey]})) == []

    async def test_history_without_a_channel_covers_the_readable_ones(self, owner, agent, channel):
        mention = await owner.say(channel, "seen", to=agent.keys)
        await owner.say(await owner.create_channel(private=True), "unseen", to=agent.keys)

        assert await agent.query({"kinds": [9], "#p": [agent.pubkey]}) == [mention]

    async def test_a_thread_query_is_oldest_first_without_the_root(self, owner, agent, channel):
        now = time.time()
        root = await owner.say(channel, "root", at=now - 3)
        first = await owner.say(channel, "first", reply_to=root, at=now - 2)
        second = await owner.say(channel, "second", reply_to=first, at=now - 1)
        thread = chat(channel, **{"#e": [root.id]})
        cursor = {"thread_cursor": first.created_at, "thread_cursor_id": first.id}

        assert await agent.query({"ids": [root.id]}, thread) == [root, second, first]
        assert await agent.query(thread | {"depth_limit": 10}) == [first, second]
        assert await agent.query(thread | {"depth_limit": 1}) == [first]
        assert await agent.query(thread | {"depth_limit": 10} | cursor) == [second]

    async def test_the_timeline_leaves_out_replies_and_ends_with_its_bounds(self, owner, agent, channel):
        root = await owner.say(channel, "root")
        await owner.say(channel, "reply", reply_to=root)

        shown, bounds = await agent.query(chat(channel, top_level=True))

        assert (shown, bounds.kind, json.loads(bounds.content)["has_more"]) == (root, 39006, False)

    async def test_an_empty_list_matches_nothing(self, owner, channel):
        await owner.say(channel, "hi")

        assert await owner.query(*(chat(channel) | {name: []} for name in ("kinds", "authors", "#h"))) == []

    async def test_search_finds_whole_words_in_any_case(self, owner, agent, channel):
        found = await owner.say(channel, "The Walrus sleeps")
        await owner.say(channel, "The otter sleeps")

        assert await agent.query(chat(channel, search="walrus sleeps")) == [found]
        assert await agent.query(chat(channel, search="walr")) == []

    async def test_one_query_gives_the_standing_profiles_of_32_authors(self, owner, agent, stranger):
        await agent.set_profile(name="old")
        profiles = {(await person.set_profile(name="new")).id for person in (agent, stranger)}
        authors = [agent.pubkey, stranger.pubkey, *(Keys.generate().pubkey for _ in range(30))]

        together = await owner.query({"kinds": [0], "authors": authors, "limit": 32})
        apart = await owner.query(*({"kinds": [0], "authors": [each], "limit": 1} for each in authors))

        assert {event.id for event in together} == {event.id for event in apart} == profiles
        assert [attested_owner(event) for event in apart] == [owner.pubkey, None]


class TestPublishing:
    async def test_unknown_tags_and_attestations_pass_through(self, owner, agent, channel):
        tags = [["dedupe", "turn 7"], ["buzz:gateway", "notice"], agent.auth_tag]
        event = await agent.say(channel, 'é 👀 \u2028 \x7f \x01 "\\', tags=tags)

        (stored,) = await owner.query(chat(channel))

        assert stored == event
        assert attested_owner(stored) == owner.pubkey

    async def test_a_resent_event_is_a_duplicate_even_once_deleted(self, agent, channel):
        event = await agent.say(channel, "once")
        async with agent.listen() as socket:
            assert await socket.publish(event) == (True, "duplicate:")
        await agent.delete(event)

        assert await agent.publish(event) == {"event_id": event.id, "accepted": True, "message": "duplicate:"}
        assert await agent.query({"ids": [event.id]}) == []

    async def test_an_older_replaceable_event_is_dropped_as_a_duplicate(self, agent):
        standing = await agent.set_profile(name="new")

        answer = await agent.publish(agent.sign(0, "{}", at=standing.created_at - 1))

        assert (answer["accepted"], answer["message"]) == (True, "duplicate:")
        assert await agent.query({"kinds": [0], "authors": [agent.pubkey]}) == [standing]

    @pytest.mark.parametrize("direction", [-1, 1])
    async def test_timestamps_must_be_within_900_seconds(self, agent, channel, direction):
        await agent.say(channel, "inside", at=time.time() + direction * 880)

        assert await refusal(agent.say(channel, "outside", at=time.time() + direction * 920)) == (
            400,
            "invalid: event timestamp too far from server time",
        )

    async def test_malformed_events_are_refused_with_their_reasons(self, agent, channel):
        here = [["h", channel]]
        good = agent.sign(9, "hi", here)
        cases = {
            "invalid: invalid event id: computed ": msgspec.structs.replace(good, content="changed"),
            "invalid: invalid schnorr signature": msgspec.structs.replace(good, sig=agent.sign(9).sig),
            "invalid: channel-scoped events must include an h tag": agent.sign(9, "hi"),
            "invalid: content exceeds maximum size of 262144 bytes": agent.sign(9, "é" * 131073, here),
            "invalid: kind 20001 is only accepted via WebSocket": agent.sign(20001, "online"),
            "invalid: kind:0 content must be valid JSON": agent.sign(0, "{"),
            "invalid: membership notifications are relay-signed only": agent.sign(44100, "", here),
            "restricted: unknown event kind": agent.sign(20002, "", here),
        }
        for reason, event in cases.items():
            status, message = await refusal(agent.publish(event))
            assert (status, message[: len(reason)]) == (400, reason)

    async def test_a_reply_must_name_its_true_root_in_the_same_channel(self, owner, agent, channel):
        reply = await owner.say(channel, "reply", reply_to=await owner.say(channel, "root"))

        _, rootless = await refusal(agent.say(channel, "hi", tags=[["e", reply.id, "", "reply"]]))
        _, elsewhere = await refusal(agent.say(await owner.create_channel(), "hi", reply_to=reply))

        assert rootless == "invalid: root tag does not match thread ancestry"
        assert elsewhere == "invalid: parent event belongs to a different channel"

    async def test_a_deleted_parent_refuses_even_a_reply_that_is_stored(self, owner, agent, channel):
        parent = await owner.say(channel, "question")
        answer = await agent.say(channel, "answer", reply_to=parent)
        await owner.delete(parent)

        assert await refusal(agent.publish(answer)) == (400, "invalid: reply parent not found")
        assert await agent.query({"ids": [answer.id]}) == [answer]

    async def test_a_deleted_root_does_not_stop_a_nested_reply(self, owner, agent, channel):
        root = await owner.say(channel, "root")
        parent = await owner.say(channel, "question", reply_to=root)
        await owner.delete(root)

        answer = await agent.say(channel, "answer", reply_to=parent)

        assert answer in await owner.query(chat(channel, **{"#e": [root.id]}))

    async def test_an_edit_is_a_new_event_by_the_author_or_their_owner(self, owner, agent, channel):
        mine, theirs = await agent.say(channel, "mine"), await owner.say(channel, "theirs")

        edit = await owner.edit(mine, "corrected")

        assert await agent.query({"ids": [mine.id]}, {"kinds": [40003], "#h": [channel]}) == [mine, edit]
        assert await refusal(agent.edit(theirs, "no")) == (400, "invalid: must be event author to edit")

    async def test_only_kind_9005_lets_an_admin_delete_for_others(self, owner, stranger):
        channel = await owner.create_channel()
        event = await stranger.say(channel, "spam")

        assert await refusal(owner.delete(event)) == (400, "invalid: must be event author")
        deletion = await owner.delete(event, kind=9005)
        assert await owner.query({"kinds": [9, 9005], "#h": [channel]}) == [deletion]

    async def test_a_reaction_can_be_repeated_only_after_its_removal(self, owner, agent, channel):
        event = await owner.say(channel, "hi")
        first = await agent.react(event, "👀")

        assert await refusal(agent.react(event, "👀")) == (200, "duplicate: reaction already exists")
        await agent.delete(first)
        second = await agent.react(event, "👀")
        assert await agent.query({"kinds": [7], "authors": [agent.pubkey], "#e": [event.id]}) == [second]

    async def test_what_is_deleted_takes_no_reaction_or_edit_but_can_be_deleted_again(self, agent, channel):
        event = await agent.say(channel, "hi")
        await agent.delete(event)

        assert await refusal(agent.react(event)) == (400, "invalid: reaction target event not found")
        assert await refusal(agent.edit(event, "no")) == (400, "invalid: edit target event not found")
        await agent.delete(event)

    async def test_a_removed_reaction_sent_again_is_pushed_and_blocks_the_next(self, owner, agent, channel):
        event, wanted = await owner.say(channel, "hi"), {"kinds": [7], "#h": [channel]}
        reaction = await agent.react(event)
        await agent.delete(reaction)
        async with owner.listen(wanted) as socket:
            assert (await agent.publish(reaction))["message"] == ""
            assert await socket.events() == [reaction]

        assert await owner.query(wanted) == []
        assert await refusal(agent.react(event)) == (200, "duplicate: reaction already exists")

    async def test_a_reply_is_followed_by_a_summary_of_its_thread(self, owner, agent, channel):
        root = await owner.say(channel, "root")
        async with agent.listen({"#h": [channel], "limit": 0}) as socket:
            await owner.say(channel, "reply", reply_to=root)
            (summary,) = await socket.events(where=lambda event: event.kind == 39005)

        assert (summary.value("e"), json.loads(summary.content)["reply_count"]) == (root.id, 1)

    async def test_forum_comments_thread_like_messages(self, owner, agent):
        forum = await owner.create_channel(type="forum")
        post = await owner.say(forum, "topic", kind=45001)
        comment = await owner.say(forum, "question", kind=45003, reply_to=post)
        answer = await agent.say(forum, "answer", kind=45003, reply_to=comment)

        assert await owner.query({"kinds": [45003], "#h": [forum], "#e": [comment.id]}) == [answer]
        assert (await agent.query({"kinds": [39000], "#d": [forum]}))[0].value("t") == "forum"


class TestChannels:
    async def test_joining_and_removal_are_announced_on_a_global_subscription(self, owner, agent):
        channel = await owner.create_channel(private=True)
        async with agent.listen(notices(agent)) as socket:
            await owner.add_member(channel, agent.keys)
            await socket.events()
            watch = await socket.subscribe(chat(channel))
            await owner.remove_member(channel, agent.keys)
            added, removed = await socket.events(2)
            assert await socket.frame("CLOSED") == ["CLOSED", watch, "restricted: channel access revoked"]

        assert [(each.kind, each.channel) for each in (added, removed)] == [
            (44100, channel),
            (44101, channel),
        ]
        assert json.loads(added.content) == {
            "type": "member_added",
            "channel_id": channel,
            "actor": owner.pubkey,
        }
        assert await agent.query({"kinds": [39002], "#p": [agent.pubkey]}) == []

    async def test_membership_notices_are_not_found_by_their_channel(self, agent, channel):
        assert [event.channel for event in await agent.query(notices(agent))] == [channel]
        assert await agent.query(notices(agent) | {"#h": [channel]}) == []

    async def test_losing_one_of_two_channels_closes_nothing(self, owner, agent, channel):
        other = await owner.create_channel()
        async with agent.listen(chat(channel, other)) as socket:
            await owner.remove_member(channel, agent.keys)
            await owner.say(channel, "lost")
            await owner.say(other, "kept")
            assert (texts(await socket.events()), socket.unread) == (["kept"], [])

    async def test_members_and_metadata_arrive_live_under_the_channel(self, owner, agent, stranger, channel):
        async with agent.listen({"kinds": [39000, 39002], "#h": [channel], "limit": 0}) as socket:
            await owner.add_member(channel, stranger.keys, "admin")
            await owner.send(9002, tags=[["h", channel], ["name", "renamed"]])
            (metadata,) = await socket.events(where=lambda event: event.has_tag("name", "renamed"))
            members, *_ = await socket.events(where=lambda event: event.has_tag("p", stranger.pubkey))

        roles = {tag[1]: tag[3] for tag in members.tags if tag[0] == "p"}
        assert roles == {owner.pubkey: "owner", agent.pubkey: "bot", stranger.pubkey: "admin"}
        assert metadata.tags == [
            ["d", channel],
            ["name", "renamed"],
            ["private"],
            ["closed"],
            ["t", "stream"],
        ]

    async def test_an_archived_channel_refuses_writes_and_keeps_its_members(self, owner, agent, channel):
        await owner.send(9002, tags=[["h", channel], ["archived", "true"]])

        metadata, members = await agent.query(
            *({"kinds": [kind], "#d": [channel]} for kind in (39000, 39002))
        )

        assert metadata.has_tag("archived", "true")
        assert members.has_tag("p", agent.pubkey)
        assert await refusal(agent.say(channel, "hi")) == (400, "invalid: channel is archived")

    async def test_a_deleted_channel_vanishes_without_a_notice(self, owner, agent, channel):
        await owner.send(9008, tags=[["h", channel]])

        assert await agent.query({"kinds": [39000, 39002], "#d": [channel]}) == []
        assert [event.kind for event in await agent.query(notices(agent))] == [44100]
        assert await refusal(agent.say(channel, "hi")) == (400, "restricted: not a channel member")

    async def test_a_dm_is_a_hidden_private_channel_of_plain_members(self, owner, agent):
        dm = await owner.open_dm(agent.keys)

        metadata, members = await agent.query(*({"kinds": [kind], "#d": [dm]} for kind in (39000, 39002)))

        assert await agent.open_dm(owner.keys) == dm
        others = [tag for tag in metadata.tags if tag[0] != "p"]
        assert others == [["d", dm], ["name", "DM"], ["private"], ["hidden"], ["closed"], ["t", "dm"]]
        assert set(metadata.values("p")) == {owner.pubkey, agent.pubkey}
        assert [tag[3] for tag in members.tags if tag[0] == "p"] == ["member", "member"]
        assert [event.channel for event in await agent.query(notices(agent))] == [dm]

    async def test_an_agent_can_limit_who_adds_it(self, owner, agent, stranger):
        await agent.send(10100, '{"channel_add_policy":"owner_only"}')

        _, reason = await refusal(stranger.add_member(await stranger.create_channel(), agent.keys))

        assert reason.startswith("invalid: policy:owner_only")
        await owner.add_member(await owner.create_channel(), agent.keys)


class TestAgentEvents:
    async def test_typing_is_pushed_and_never_stored(self, owner, agent, channel):
        wanted, typing = {"kinds": [20002], "#h": [channel]}, agent.sign(20002, "", [["h", channel]])
        async with owner.listen(wanted) as watcher, agent.listen() as socket:
            assert await socket.publish(typing) == (True, "")
            assert await watcher.events() == [typing]
        assert await owner.query(wanted) == []

    async def test_presence_is_reported_by_the_relay_until_offline(self, owner, agent):
        wanted = {"kinds": [20001], "authors": [agent.pubkey]}
        async with agent.listen() as socket:
            await socket.publish(agent.sign(20001, "online"))
            assert [(each.value("p"), each.content) for each in await owner.query(wanted)] == [
                (agent.pubkey, "online")
            ]
            await socket.publish(agent.sign(20001, "offline"))
            assert await owner.query(wanted) == []

    async def test_observer_frames_pass_only_between_an_agent_and_its_owner(self, owner, agent, stranger):
        def frame(sender, recipient, direction):
            tags = [["p", recipient.pubkey], ["agent", agent.pubkey], ["frame", direction]]
            return sender.sign(24200, CIPHERTEXT, tags)

        telemetry, control = frame(agent, owner, "telemetry"), frame(owner, agent, "control")
        async with (
            owner.listen({"kinds": [24200], "#p": [owner.pubkey]}) as desktop,
            agent.listen({"kinds": [24200], "#p": [agent.pubkey]}) as socket,
        ):
            assert await socket.publish(telemetry) == await desktop.publish(control) == (True, "")
            assert (await desktop.events(), await socket.events()) == ([telemetry], [control])
            assert await socket.publish(frame(agent, stranger, "telemetry")) == (
                False,
                "restricted: observer frame is not authorized for this agent owner",
            )

    async def test_turn_metrics_go_to_the_registered_owner_alone(self, owner, agent, stranger):
        metric = await agent.send(44200, CIPHERTEXT, [["p", owner.pubkey], ["agent", agent.pubkey]])

        assert await owner.query({"kinds": [44200], "#p": [owner.pubkey]}) == [metric]
        assert await agent.query({"ids": [metric.id]}) == []
        assert await refusal(
            agent.send(44200, CIPHERTEXT, [["p", stranger.pubkey], ["agent", agent.pubkey]])
        ) == (
            403,
            "restricted: agent-turn-metric `p` tag must be the registered owner of this agent",
        )

    async def test_memory_is_replaced_by_name_and_read_by_its_two_parties(self, owner, agent, stranger):
        tags, wanted = [["d", "ab" * 32], ["p", owner.pubkey]], {"kinds": [30174], "authors": [agent.pubkey]}
        await agent.send(30174, CIPHERTEXT, tags, at=time.time() - 1)
        newest = await agent.send(30174, CIPHERTEXT, tags)

        assert await agent.query(wanted) == await owner.query(wanted | {"#p": [owner.pubkey]}) == [newest]
        assert (await refusal(stranger.query(wanted)))[0] == 403


class TestMedia:
    @pytest.mark.parametrize(
        ("data", "mime"), [(PIXEL, "image/png"), (b"a log\n", "application/octet-stream")]
    )
    async def test_an_attachment_is_fetched_with_a_token_only(self, owner, agent, channel, data, mime):
        imeta = await owner.upload(data)
        await owner.say(channel, "look", tags=[imeta])
        url = imeta[1].removeprefix("url ")

        assert imeta[2] == f"m {mime}"
        assert await agent.download(url) == data
        assert await refusal(agent.request("GET", url.removeprefix(agent.http_url), None, {})) == (
            401,
            "authentication failed",
        )
        assert await refusal(agent.download(f"/media/{'0' * 64}.png")) == (404, "not found")

    async def test_an_imeta_tag_must_describe_a_blob_that_the_relay_holds(self, owner, channel):
        name, url, mime, sha256, size = await owner.upload(PIXEL)
        foreign = url.replace(owner.http_url, "https://elsewhere.invalid")
        cases = {
            "invalid: imeta tag must include url, m, x, and size": [url, mime, sha256],
            "invalid: disallowed imeta key: colour": [url, mime, sha256, size, "colour red"],
            "invalid: imeta url must be a local /media/ path": [foreign, mime, sha256, size],
            "invalid: imeta size (1) does not match stored size (70)": [url, mime, sha256, "size 1"],
        }
        for reason, fields in cases.items():
            assert await refusal(owner.say(channel, "look", tags=[[name, *fields]])) == (400, reason)
