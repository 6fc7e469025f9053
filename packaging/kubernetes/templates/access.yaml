{{- /* The base's objects, in the release's namespace. That one is Helm's to make. */}}
{{- range regexSplit "\n---\\s" (.Files.Get "access.yaml") -1 }}
{{- $object := fromYaml . }}
{{- range concat (list $object.metadata) ($object.subjects | default list) }}
{{- if .namespace }}{{ $_ := set . "namespace" $.Release.Namespace }}{{ end }}
{{- end }}
{{- if ne $object.kind "Namespace" }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
