//! Once something is purged, or changed by a write, nobody gets the old version.

use levee::purge::Target;

use crate::scene::*;

fn url(url: &str) -> Target {
    Target::Url(url.into())
}

fn prefix(prefix: &str) -> Target {
    Target::Prefix(prefix.into())
}

fn tag(tag: &str) -> Target {
    Target::Tags(vec![tag.into()])
}

/// Each kind of purge that covers `/menu` when it is tagged `menus`.
fn every_kind() -> [Target; 4] {
    [url("/menu"), prefix("/me"), tag("menus"), Target::All]
}

fn tagged(body: &str) -> Answer {
    fresh(body).etag(body).header("surrogate-key", "menus")
}

/// Stores each path, and has the origin answer `new` from then on.
async fn hold(scene: &Scene, paths: &[&str]) {
    for path in paths {
        scene.store(path, fresh("old")).await;
    }
    scene.origin.always(fresh("new"));
}

/// Those of `paths` that are no longer answered `old`.
async fn changed<'a>(scene: &Scene, paths: &[&'a str]) -> Vec<&'a str> {
    let mut changed = Vec::new();
    for path in paths {
        if scene.get(path).await.text() != "old" {
            changed.push(*path);
        }
    }
    changed
}

#[tokio::test(start_paused = true)]
async fn a_purge_covers_what_it_names_and_no_more() {
    let paths = ["/menu/4", "/menu/4?page=2", "/menu/42", "/menus", "/other"];
    for (target, expected) in [
        (url("/menu/4"), &paths[..1]),
        (url("/menu/4?page=2"), &paths[1..2]),
        (url("https://shop.test/menu/4"), &paths[..1]),
        (url("http://other.test/menu/4"), &[]),
        (prefix("/menu/"), &paths[..3]),
        (prefix("http://shop.test/menu"), &paths[..4]),
        (prefix("http://other.test/"), &[]),
        (tag("unused"), &[]),
        (Target::All, &paths[..]),
    ] {
        let scene = Scene::new();
        hold(&scene, &paths).await;
        scene.purge(target);
        assert_eq!(changed(&scene, &paths).await, expected);
        for path in paths {
            scene.get(path).await.assert_hit();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn purging_a_url_covers_every_host_scheme_origin_variant_and_client() {
    let scene = Scene::route("credentials = 'per_client'\nkey.headers = ['x-store']");
    let asks = [
        scene.get("/menu"),
        scene.get("/menu").host("other.test"),
        scene.get("/menu").header("x-forwarded-proto", "https"),
        scene.get("/menu").header("origin", "https://app.test"),
        scene.get("/menu").header("accept-language", "de"),
        scene
            .get("/menu")
            .header("accept-language", "de")
            .header("accept-encoding", "gzip"),
        scene.get("/menu").header("x-store", "1"),
        scene.get("/menu").header("cookie", "id=ann"),
    ];
    scene.origin.always(
        fresh(json(2 * KIB))
            .json()
            .vary("Accept-Language, Accept-Encoding"),
    );
    for ask in asks.iter().chain(&asks) {
        ask.clone().await.assert_status(200);
        settle().await;
    }

    scene
        .origin
        .always(fresh("new").vary("Accept-Language, Accept-Encoding"));
    scene.purge(url("/menu"));
    for ask in asks {
        ask.await.assert_ok("new");
    }
}

#[tokio::test(start_paused = true)]
async fn a_purge_covers_every_spelling_of_a_host_that_its_routes_do() {
    let scene = Scene::with("[[route]]\nhost = 'shop.test'\npath = '/menu'\nttl = '1m'");
    for host in [
        "SHOP.test:8080",
        "shop.test.",
        "shop.test..",
        "shop.test..:80",
    ] {
        let menu = scene.get("/menu").host(host);
        scene.origin.answers(ok("old")).answers(ok("new"));
        menu.clone().await.assert_stored();
        scene.purge(url("http://shop.test/menu"));
        menu.await.assert_ok("new");
    }
}

#[tokio::test(start_paused = true)]
async fn a_purged_url_is_read_the_way_its_route_reads_requests() {
    let scene = Scene::route("key = { drop_query = ['utm_*'], sort_query = true }");
    hold(&scene, &["/menu?a=1&b=2"]).await;
    scene.purge(url("/menu?b=2&utm_source=mail&a=1"));
    scene.get("/menu?a=1&b=2").await.assert_ok("new");
}

#[tokio::test(start_paused = true)]
async fn a_purge_covers_a_url_as_typed_and_as_clients_escape_it() {
    let typed = "/{café}|^?q=o'neil";
    let sent = [
        typed,
        "/{caf%C3%A9}|^?q=o'neil",
        "/%7Bcaf%C3%A9%7D|^?q=o%27neil",
        "/%7Bcaf%C3%A9%7D|%5E?q=o%27neil",
        "/%7Bcaf%C3%A9%7D%7C%5E?q=o%27neil",
    ];
    for target in [
        url(typed),
        prefix(typed),
        url(&format!("http://{HOST}{typed}")),
    ] {
        let scene = Scene::new();
        hold(&scene, &sent).await;
        scene.purge(target);
        assert_eq!(changed(&scene, &sent).await, sent);
    }
}

#[tokio::test(start_paused = true)]
async fn a_whole_url_may_be_typed_with_characters_that_must_be_escaped() {
    let scene = Scene::new();
    hold(&scene, &["/menu?q=%3C5"]).await;
    scene.purge(url("http://shop.test/menu?q=<5"));
    scene.get("/menu?q=%3C5").await.assert_ok("new");
}

#[tokio::test(start_paused = true)]
async fn tags_come_from_any_of_the_origins_tag_headers() {
    for (name, value) in [
        ("surrogate-key", "lunch menus"),
        ("cache-tag", "lunch,menus"),
        ("xkey", "lunch menus"),
        ("cache-groups", "\"lunch\", \"menus\""),
    ] {
        let scene = Scene::new();
        scene.store("/menu", fresh("old").header(name, value)).await;
        hold(&scene, &["/other"]).await;

        scene.purge(tag("menu"));
        scene.get("/menu").await.assert_hit();
        scene.purge(Target::Tags(vec!["unused".into(), "menus".into()]));
        assert_eq!(changed(&scene, &["/menu", "/other"]).await, ["/menu"]);
    }
}

const RESTAURANTS: &str = "route = [
    { path = '/restaurants/{id}/menu', tags = ['restaurant-{id}'] },
    { path = '/restaurants/{id}/dishes', invalidates = ['restaurant-{id}'] },
]";
const MENUS: [&str; 3] = [
    "/restaurants/Ab/menu",
    "/restaurants/Ab/menu?page=2",
    "/restaurants/7/menu",
];

#[tokio::test(start_paused = true)]
async fn a_routes_tags_are_filled_in_from_the_path() {
    let scene = Scene::with(RESTAURANTS);
    hold(&scene, &MENUS).await;
    scene.purge(tag("restaurant-Ab"));
    assert_eq!(changed(&scene, &MENUS).await, MENUS[..2]);
}

#[tokio::test(start_paused = true)]
async fn a_successful_write_purges_the_tags_that_its_route_invalidates() {
    let scene = Scene::with(RESTAURANTS);
    hold(&scene, &MENUS).await;
    scene.origin.answers(status(422)).answers(status(201));
    scene.post("/restaurants/7/dishes").await.assert_status(422);
    scene
        .post("/restaurants/Ab/dishes")
        .await
        .assert_status(201);
    assert_eq!(changed(&scene, &MENUS).await, MENUS[..2]);
}

#[tokio::test(start_paused = true)]
async fn a_tag_survives_a_304_that_does_not_repeat_it() {
    let scene = Scene::new();
    scene.store("/menu", tagged("old")).await;
    wait(secs(61)).await;
    scene.origin.answers(not_modified());
    scene.get("/menu").await.assert_revalidated();

    scene.purge(tag("menus"));
    scene.store("/menu", tagged("new")).await;
}

#[tokio::test(start_paused = true)]
async fn a_purge_lifts_a_404_at_once() {
    let scene = Scene::route("ttl = '10m'");
    scene.store("/products/42", status(404)).await;
    scene.purge(url("/products/42"));
    scene.store("/products/42", ok("product")).await;
}

#[tokio::test(start_paused = true)]
async fn a_hard_purge_leaves_nothing_to_serve_stale_or_to_revalidate() {
    for target in every_kind() {
        let scene = Scene::route("ttl = '1m'");
        scene.store("/menu", tagged("old")).await;
        scene.purge(target);

        scene.origin.answers(status(503));
        scene.get("/menu").await.assert_status(503);
        scene.origin.last().assert_no_header("if-none-match");
    }
}

#[tokio::test(start_paused = true)]
async fn a_purge_is_remembered_for_as_long_as_what_it_covers_could_live() {
    for target in every_kind() {
        let scene = Scene::new();
        scene
            .store(
                "/menu",
                ok("old").max_age(86_400).header("surrogate-key", "menus"),
            )
            .await;
        scene.purge(target);
        wait(secs(3600)).await;
        scene.store("/menu", tagged("new")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_soft_purge_serves_the_old_copy_while_one_refresh_runs() {
    for target in every_kind() {
        let scene = Scene::route("ttl = '1m'");
        scene.store("/menu", tagged("old")).await;
        scene.soft_purge(target);

        scene.origin.answers(tagged("new").after(ms(100)));
        for reply in scene.get("/menu").times(20).await {
            reply.assert_ok("old").assert_stale_while_revalidating();
        }
        wait(ms(110)).await;
        scene
            .origin
            .last()
            .assert_header("if-none-match", "\"old\"");
        scene.get("/menu").await.assert_hit().assert_ok("new");
    }
}

#[tokio::test(start_paused = true)]
async fn a_soft_purge_respects_must_revalidate() {
    let scene = Scene::route("ttl = '1m'");
    scene
        .store("/menu", tagged("old").cache_control("must-revalidate"))
        .await;
    scene.soft_purge(url("/menu"));

    scene.origin.answers(not_modified());
    scene
        .get("/menu")
        .await
        .assert_revalidated()
        .assert_ok("old");
    scene.get("/menu").await.assert_hit();
}

#[tokio::test(start_paused = true)]
async fn a_soft_purge_does_not_undo_a_hard_one() {
    for (hard, soft) in every_kind().into_iter().zip(every_kind()) {
        let scene = Scene::route("ttl = '1m'");
        scene.store("/menu", tagged("old")).await;
        scene.purge(hard);
        scene.soft_purge(soft);
        scene.store("/menu", tagged("new")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_purge_beats_a_fill_in_flight_and_later_requests_share_one_follow_up() {
    let slow_head = tagged("old price").after(secs(1));
    let slow_body = tagged("old price").paced(5, secs(1));
    for old in [slow_head, slow_body] {
        for target in every_kind() {
            let scene = Scene::new();
            scene
                .origin
                .answers(old.clone())
                .answers(tagged("new").after(ms(100)));
            let early = scene.get("/menu").start().await;
            wait(ms(300)).await;
            scene.purge(target);

            wait(ms(100)).await;
            for reply in scene.get("/menu").times(10).await {
                reply.assert_ok("new");
            }
            early.reply().await.assert_status(200);
            wait(secs(2)).await;
            scene.get("/menu").await.assert_hit().assert_ok("new");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_purge_beats_a_304_in_flight() {
    for settings in ["", "ttl = '1m'"] {
        for target in every_kind() {
            let scene = Scene::route(settings);
            scene.store("/menu", tagged("old")).await;
            wait(secs(61)).await;
            scene
                .origin
                .answers(not_modified().after(secs(1)))
                .answers(tagged("new"));
            let _early = scene.get("/menu").start().await;
            wait(ms(300)).await;
            scene.purge(target);

            scene.get("/menu").await.assert_ok("new");
            wait(secs(2)).await;
            scene.get("/menu").await.assert_hit().assert_ok("new");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_fill_overtaken_by_a_soft_purge_is_not_fresh() {
    for target in every_kind() {
        let scene = Scene::new();
        scene
            .origin
            .answers(tagged("old").after(secs(1)))
            .answers(tagged("new"));
        let early = scene.get("/menu").start().await;
        scene.soft_purge(target);
        early.reply().await.assert_status(200);
        scene.get("/menu").await.assert_ok("new");
    }
}

#[tokio::test(start_paused = true)]
async fn a_purge_of_something_else_does_not_void_a_fill() {
    let scene = Scene::new();
    scene.origin.answers(tagged("menu").after(secs(1)));
    let _early = scene.get("/menu").start().await;
    for target in [url("/other"), prefix("/other"), tag("other")] {
        scene.purge(target);
    }
    scene.get("/menu").await.assert_ok("menu");
    scene.get("/menu").await.assert_hit();
}

#[tokio::test(start_paused = true)]
async fn a_write_purges_its_url_only_when_it_succeeds() {
    for method in ["PUT", "POST", "PATCH", "DELETE", "MOVE"] {
        let scene = Scene::new();
        hold(&scene, &["/menu", "/other"]).await;
        for (code, expected) in [(401, &[][..]), (500, &[]), (204, &["/menu"])] {
            scene.origin.answers(status(code));
            scene
                .request(method, "/menu")
                .header("authorization", "ann")
                .await
                .assert_status(code);
            assert_eq!(changed(&scene, &["/menu", "/other"]).await, expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_answer_is_lost_has_its_url_revalidated() {
    for (lost, code) in [
        (hang(), 504),
        (hang_up(), 502),
        (ok("done").cut_halfway(), 502),
    ] {
        let scene = Scene::new();
        let old = ok("old").max_age(3600).etag("v1");
        scene.store("/menu", old.clone()).await;
        scene.store("/other", old).await;
        scene.origin.answers(lost);
        scene.put("/menu").await.assert_status(code);

        scene.origin.answers(fresh("new"));
        scene.get("/menu").await.assert_ok("new");
        scene.origin.last().assert_header("if-none-match", "\"v1\"");
        scene.get("/other").await.assert_hit();
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_answer_is_lost_leaves_the_old_copy_for_an_outage() {
    let scene = Scene::route("ttl = '1h'\nstale_while_revalidate = '0s'");
    scene.store("/menu", ok("old")).await;
    scene.origin.answers(hang());
    scene.put("/menu").await.assert_status(504);

    scene.origin.goes_down();
    scene
        .get("/menu")
        .await
        .assert_ok("old")
        .assert_stale_on_error();
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_answer_is_lost_has_its_routes_tags_revalidated() {
    let scene = Scene::with(RESTAURANTS);
    hold(&scene, &MENUS).await;
    scene.origin.answers(hang_up());
    scene
        .post("/restaurants/Ab/dishes")
        .await
        .assert_status(502);
    assert_eq!(changed(&scene, &MENUS).await, MENUS[..2]);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_was_sent_once_and_could_not_be_sent_again_is_in_doubt() {
    let scene = Scene::route("ttl = '1h'\nstale_while_revalidate = '0s'");
    scene.store("/menu", ok("old")).await;
    scene.origin.answers(hang());
    let delete = scene.request("DELETE", "/menu").start().await;
    scene.origin.goes_down();
    delete.reply().await.assert_status(502);

    scene.origin.comes_up();
    scene.origin.answers(status(404));
    scene.get("/menu").await.assert_status(404);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_times_out_before_it_has_a_connection_purges_nothing() {
    let scene = Scene::route("timeout = '1s'");
    scene.store("/menu", ok("old").max_age(3600)).await;
    scene.origin.server_is_silent("api.test");
    wait(secs(10)).await;
    scene.put("/menu").await.assert_status(504);
    scene.get("/menu").await.assert_hit();
}

#[tokio::test(start_paused = true)]
async fn a_write_that_was_never_sent_purges_nothing() {
    let scene = Scene::with("origin.api = { max_concurrency = 1, max_queue = 0 }");
    scene.store("/menu", fresh("old")).await;
    scene.origin.answers(ok("report").after(secs(1)));
    let busy = scene.get("/report").start().await;
    scene.put("/menu").await.assert_cache("detail=queue-full");
    busy.reply().await;

    scene.origin.goes_down();
    settle().await;
    scene
        .put("/menu")
        .await
        .assert_cache("detail=origin-unreachable");
    for _ in 0..30 {
        scene.put("/menu").await;
    }
    scene.put("/menu").await.assert_cache("detail=breaker-open");
    scene.get("/menu").await.assert_hit();
}

#[tokio::test(start_paused = true)]
async fn safe_requests_purge_nothing() {
    let scene = Scene::new();
    scene.store("/menu", tagged("old")).await;
    scene
        .origin
        .always(ok("fine").header("cache-group-invalidation", "\"menus\""));
    scene.request("OPTIONS", "/menu").await.assert_ok("fine");
    scene
        .get("/menu")
        .header("cookie", "id=ann")
        .await
        .assert_ok("fine");
    scene.get("/menu").await.assert_hit();
}

#[tokio::test(start_paused = true)]
async fn a_write_purges_the_locations_that_it_names_on_its_own_host() {
    for name in ["location", "content-location"] {
        for (location, expected) in [
            ("/orders/7", "new"),
            ("7", "new"),
            ("../orders/7#top", "new"),
            ("https://SHOP.test/orders/7", "new"),
            ("https://shop.test./orders/7", "new"),
            ("//other.test/orders/7", "old"),
            ("http://other.test/orders/7", "old"),
        ] {
            let scene = Scene::new();
            scene.origin.answers(fresh("old"));
            let elsewhere = scene.get("/orders/7").host("other.test");
            elsewhere.clone().await.assert_stored();
            hold(&scene, &["/orders/7"]).await;

            scene.origin.answers(status(303).header(name, location));
            scene.post("/orders/new").await.assert_status(303);
            assert_eq!(
                scene.get("/orders/7").await.text(),
                expected,
                "{name}: {location}"
            );
            elsewhere.await.assert_hit();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_writes_answer_can_name_groups_to_drop() {
    let scene = Scene::new();
    scene
        .store("/menu", fresh("old").header("cache-groups", "\"menus\""))
        .await;
    hold(&scene, &["/other"]).await;
    scene
        .origin
        .answers(status(204).header("cache-group-invalidation", "\"drinks\", \"menus\""));
    scene.post("/admin/import").await.assert_status(204);
    assert_eq!(changed(&scene, &["/menu", "/other"]).await, ["/menu"]);
}

#[tokio::test(start_paused = true)]
async fn a_write_purges_even_if_its_client_did_not_wait_for_the_answer() {
    let scene = Scene::new();
    hold(&scene, &["/menu"]).await;
    scene.origin.answers(status(204).after(secs(1)));
    drop(scene.put("/menu").start().await);

    wait(secs(2)).await;
    scene.get("/menu").await.assert_ok("new");
}

#[tokio::test(start_paused = true)]
async fn a_write_beats_a_fill_in_flight() {
    let scene = Scene::new();
    scene
        .origin
        .answers(fresh("old").after(secs(1)))
        .answers(status(204))
        .answers(fresh("new"));
    let _early = scene.get("/menu").start().await;
    scene.put("/menu").await.assert_status(204);
    scene.get("/menu").await.assert_ok("new");
}
