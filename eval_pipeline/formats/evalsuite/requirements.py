"""Marks an EvalSuite's cases as required, and tags them, as its annotations say.

The resource's schema has no such fields, so the API server would drop them from an inline case.
"""

from msgspec.structs import replace

from eval_pipeline.formats.chunking import collect_cases
from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.evalsuite.annotations import PREFIX, Annotations
from eval_pipeline.formats.validation import ErrorCollector, format_suggestion
from eval_pipeline.model import Case, Suite


def apply_requirements(suite: Suite, resource: Document, annotations: Annotations) -> Suite:
    """Return `suite` with the `required` and `tags` annotations applied to its cases.

    Raises:
        InputError: An annotation names a case that `suite` does not have.
    """
    required_ids = dict.fromkeys(annotations.required)
    tags_by_id: dict[str, list[str]] = {}
    for tag, case_id in annotations.tags:
        tags_by_id.setdefault(case_id, []).append(tag)
    # A resource that is validated without reading its manifest has no cases.
    if not (suite.cases and (required_ids or tags_by_id)):
        return suite
    known_ids = {case.id for case in suite.cases}
    ErrorCollector(
        resource.format_error(
            ["metadata", "annotations", PREFIX + key],
            f"the suite has no case {case_id!r}{format_suggestion(case_id, known_ids)}",
        )
        for key, case_ids in (("required", required_ids), ("tags", tags_by_id))
        for case_id in case_ids
        if case_id not in known_ids
    ).raise_if_any()

    def annotate_case(case: Case) -> Case:
        tags = tuple(dict.fromkeys([*case.tags, *tags_by_id.get(case.id, ())]))
        return replace(case, tags=tags, required=case.required or case.id in required_ids)

    return replace(suite, cases=collect_cases(map(annotate_case, suite.cases)))
