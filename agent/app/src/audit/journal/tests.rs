//! The journal after crashes, under floods and on a disk that fails.

use std::fs;

use super::*;

const ROOMY: Limits = Limits { bytes: 64 << 20, age: Duration::from_secs(3600) };

fn entry(seq: u64, rest: &str) -> Entry {
    Entry { seq, line: format!("{{\"seq\":{seq},{rest}\"pad\":\"{:200}\"}}\n", "").into_bytes().into() }
}

/// Every fifth is in the series of findings.
fn run(dir: &Path, limits: Limits, count: u64) -> (u64, bool) {
    let (journal, opened) = Journal::open(dir, limits, Losses::default()).unwrap();
    for (seq, index) in (opened.last_seq + 1..).zip(0..count) {
        journal.append(if index % 5 == 0 { Series::Findings } else { Series::Events }, entry(seq, ""));
    }
    journal.finish(&opened);
    let _ = opened.finished.recv();
    (opened.last_seq, opened.is_torn)
}

fn stored(dir: &Path, after: u64) -> Vec<u64> {
    let mut reader = read(dir, &Series::BOTH, after).unwrap();
    std::iter::from_fn(|| reader.next(u64::MAX).unwrap()).map(|entry| entry.seq).collect()
}

#[test]
fn a_tear_at_any_byte_keeps_every_whole_record_and_is_reported_once() {
    for (series, records) in
        [(Series::Events, 3), (Series::Findings, 6), (Series::Events, 2), (Series::Findings, 1)]
    {
        for (cut, filler) in [(1, ""), (100, ""), (100, "\0\0\0\0"), (100, "\0\n\0")] {
            let dir = tempfile::tempdir().unwrap();
            run(dir.path(), ROOMY, records);
            let path = series.path(&folder(dir.path()), series.segments(&folder(dir.path())).unwrap()[0]);
            let whole = fs::read(&path).unwrap();
            fs::write(&path, [&whole[..whole.len() - cut], filler.as_bytes()].concat()).unwrap();
            assert_eq!(run(dir.path(), ROOMY, 1), (records - 1, true), "{series:?} {records} {cut}");
            assert_eq!(run(dir.path(), ROOMY, 4), (records, false), "{series:?} {records} {cut}");
            assert_eq!(stored(dir.path(), 0), Vec::from_iter(1..=records + 4));
        }
    }
}

#[test]
fn a_reader_can_begin_anywhere() {
    let dir = tempfile::tempdir().unwrap();
    assert_eq!([7; 3].map(|count| run(dir.path(), ROOMY, count).0), [0, 7, 14]);
    (0..=22).for_each(|after| assert_eq!(stored(dir.path(), after), Vec::from_iter(after + 1..=21)));
}

#[test]
fn a_flood_of_events_stays_within_the_size_and_pushes_out_no_finding() {
    let (dir, limits) = (tempfile::tempdir().unwrap(), Limits { bytes: 1 << 20, ..ROOMY });
    let (journal, opened) = Journal::open(dir.path(), limits, Losses::default()).unwrap();
    journal.append(Series::Findings, entry(1, r#""id":"a","state":"open","#));
    (2..9000).for_each(|seq| journal.append(Series::Events, entry(seq, "")));
    journal.finish(&opened);
    let _ = opened.finished.recv();
    let kept = stored(dir.path(), 0);
    assert!(kept[0] == 1 && kept[1] > 2 && kept[1..].iter().copied().eq(kept[1]..9000));
    let bytes: u64 =
        fs::read_dir(folder(dir.path())).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!((limits.bytes / 2..=limits.bytes).contains(&bytes), "{bytes}");
}

#[test]
fn an_open_finding_outlives_its_file() {
    let dir = tempfile::tempdir().unwrap();
    let (journal, opened) = Journal::open(dir.path(), ROOMY, Losses::default()).unwrap();
    for (seq, id, state) in [(1, "a", "open"), (2, "b", "open"), (3, "b", "resolved")] {
        journal.append(Series::Findings, entry(seq, &format!(r#""id":"{id}","state":"{state}","#)));
    }
    journal.finish(&opened);
    let _ = opened.finished.recv();
    let old = fs::File::open(Series::Findings.path(&folder(dir.path()), 1)).unwrap();
    old.set_modified(std::time::SystemTime::now() - 2 * ROOMY.age).unwrap();
    run(dir.path(), ROOMY, 1);
    assert_eq!(
        (stored(dir.path(), 0), Vec::from_iter(recover(&folder(dir.path())).open.into_keys())),
        (vec![4], vec!["a".to_owned()])
    );
}

#[tokio::test]
async fn while_the_disk_fails_followers_are_served_from_memory_and_each_loss_is_counted() {
    const TOTAL: u64 = 20_000;
    let (dir, losses) = (tempfile::tempdir().unwrap(), Losses::default());
    fs::write(folder(dir.path()), "in the way").unwrap();
    let (journal, opened) = Journal::open(dir.path(), ROOMY, losses.clone()).unwrap();
    journal.append(Series::Findings, entry(1, ""));
    let mut tail = journal.tail(0);
    tail.reach(1).await;
    assert!(journal.failure().is_some() && tail.take(1).len() == 1);
    (2..=TOTAL).for_each(|seq| journal.append(Series::Events, entry(seq, "")));
    fs::remove_file(folder(dir.path())).unwrap();
    journal.finish(&opened);
    let _ = opened.finished.recv();
    let (kept, lost) = (stored(dir.path(), 0), losses.take(|_| true));
    assert_eq!((kept[0], lost), (1, vec![(Stage::Journal, TOTAL - kept.len() as u64)]));
    assert_eq!(tail.take(usize::MAX).len(), kept.len() - 1);
}

#[test]
fn a_run_that_fits_on_a_full_disk_is_no_recovery_and_hides_no_record() {
    let dir = tempfile::tempdir().unwrap();
    let (journal, opened) = Journal::open(dir.path(), ROOMY, Losses::default()).unwrap();
    // The test takes the writer's place.
    journal.finish(&opened);
    let _ = opened.finished.recv();
    let write = |result| {
        journal.0.state().begin_run().unwrap();
        journal.0.end_run(result);
    };
    let shown = |after| Vec::from_iter(journal.tail(after).take(usize::MAX).iter().map(|entry| entry.seq));
    journal.append(Series::Findings, entry(1, ""));
    journal.append(Series::Events, entry(2, ""));
    write(Err(anyhow::anyhow!("full")));
    write(Ok(()));
    journal.append(Series::Findings, entry(3, ""));
    assert_eq!((journal.failure().is_some(), shown(1)), (true, vec![2, 3]));
    write(Ok(()));
    journal.append(Series::Events, entry(4, ""));
    assert_eq!((journal.failure(), shown(2)), (None, vec![3]));
}

#[test]
fn a_later_format_is_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    crate::host::files::make_folder(&folder(dir.path())).unwrap();
    fs::write(folder(dir.path()).join("format"), "2\n").unwrap();
    run(dir.path(), ROOMY, 3);
    assert_eq!(fs::read_dir(folder(dir.path())).unwrap().count(), 1);
    assert!(read(dir.path(), &Series::BOTH, 0).err().unwrap().to_string().contains("only format 1"));
}
