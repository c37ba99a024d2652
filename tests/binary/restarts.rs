//! `levee purge`, and what a snapshot carries from one process to the next.

use tempfile::TempDir;

use super::*;

/// What stays the same across restarts.
struct Site {
    name: &'static str,
    origin: Origin,
    folder: TempDir,
}

impl Site {
    fn new(name: &'static str) -> Self {
        Self {
            name,
            origin: Origin::start(),
            folder: TempDir::new().unwrap(),
        }
    }

    fn start(&self) -> Levee {
        let folder = self.folder.path();
        let settings =
            format!("cache.snapshot = {folder:?}\ndefaults.ttl = '1h'\nadmin.token = 'sesame'");
        Levee::with_file(self.name, &self.origin, &settings)
    }

    /// Leaves a snapshot of `/a` and `/b`.
    fn save(&self) {
        let mut levee = self.start();
        self.assert_misses(&levee, "/a");
        self.assert_misses(&levee, "/b");
        levee.signal("TERM");
        levee.assert_exits_cleanly();
    }

    fn assert_misses(&self, levee: &Levee, path: &str) {
        levee.fetches(&self.origin, path, "menu", "fwd=uri-miss");
    }
}

fn assert_hits(levee: &Levee, path: &str) {
    assert_reply(send(&levee.address, &get(path)), 200, "levee; hit");
}

fn purge(levee: &Levee, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(LEVEE);
    command.args(["purge", "--admin", &levee.admin]);
    let output = command.args(arguments).env_clear().output().unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

#[test]
fn a_restart_calls_the_origin_for_nothing_that_is_fresh() {
    let site = Site::new("restart");
    site.save();
    let levee = site.start();
    assert_hits(&levee, "/a");
    assert_hits(&levee, "/b");
    assert!(site.origin.requests.try_recv().is_err());
}

#[test]
fn a_purge_followed_by_kill_9_stays_purged() {
    let site = Site::new("killed");
    site.save();
    let levee = site.start();
    let printed = purge(&levee, &["/a", "--token", "sesame"]).unwrap();
    drop(levee);
    assert!(printed.contains("purged /a"), "{printed}");

    let levee = site.start();
    site.assert_misses(&levee, "/a");
    assert_hits(&levee, "/b");
}

#[test]
fn a_file_that_is_no_snapshot_gives_a_cold_start() {
    let site = Site::new("damaged");
    site.save();
    fs::write(site.folder.path().join("snapshot"), [255; 100]).unwrap();
    site.assert_misses(&site.start(), "/a");
}

#[test]
fn purge_names_the_node_that_refused_and_still_reaches_the_others() {
    let (site, origin) = (Site::new("guarded"), Origin::start());
    let guarded = site.start();
    let open = Levee::with_file("unguarded", &origin, "defaults.ttl = '1h'");
    let site = Site { origin, ..site };
    site.assert_misses(&open, "/a");

    let complaint = purge(&guarded, &["--admin", &open.admin, "--all"]).unwrap_err();
    let expected = format!("{}: the admin token is missing", guarded.admin);
    assert!(complaint.starts_with(&expected), "{complaint}");
    site.assert_misses(&open, "/a");
}

#[test]
fn commands_finish_their_work_when_nobody_reads_what_they_print() {
    let site = Site::new("unheard");
    site.save();
    let levee = site.start();
    for arguments in [&["purge", "/a", "/b"][..], &["reload"], &["check"]] {
        let (_, closed) = std::io::pipe().unwrap();
        let mut command = Command::new(LEVEE);
        command.args(arguments).env("LEVEE_ADMIN", &levee.admin);
        succeeds(
            command
                .env("LEVEE_CONFIG", config_path(site.name))
                .stdout(closed),
        );
    }
    site.assert_misses(&levee, "/b");
}
